"""The converter for BERT."""

from typing import Any, ClassVar

from tf_nlm import tasks
from tf_nlm.models import BERT
from tf_nlm.models.size_limits import Shapes
from tf_nlm.text import Tokenizer
from tf_nlm.zoo.importers.hugging_face import converter
from tf_nlm.zoo.importers.hugging_face.converter import Options, map_linear, map_norm
from tf_nlm.zoo.importers.sentence_transformers import read_settings
from tf_nlm.zoo.importers.tokenizers import read_word_pieces
from tf_nlm.zoo.importers.weight_mapper import WeightMapper

NETWORK_WEIGHTS: converter.WeightTable = [
    (WeightMapper.map_weight, "embeddings.word_embeddings.weight", "embedding.embeddings"),
    (WeightMapper.map_weight, "embeddings.position_embeddings.weight", "positions.embeddings"),
    (WeightMapper.map_weight, "embeddings.token_type_embeddings.weight", "segments.embeddings"),
    (map_norm, "embeddings.LayerNorm", "norm"),
]
_KEY_AND_VALUE = "encoder.layer.{i}.attention.self.key+encoder.layer.{i}.attention.self.value"
BLOCK_WEIGHTS: converter.WeightTable = [
    (map_linear, "encoder.layer.{i}.attention.self.query", "blocks.{i}.attention.query"),
    (map_linear, _KEY_AND_VALUE, "blocks.{i}.attention.key_and_value"),
    (map_linear, "encoder.layer.{i}.attention.output.dense", "blocks.{i}.attention.merge"),
    (map_norm, "encoder.layer.{i}.attention.output.LayerNorm", "blocks.{i}.attention_norm"),
    (map_linear, "encoder.layer.{i}.intermediate.dense", "blocks.{i}.widen"),
    (map_linear, "encoder.layer.{i}.output.dense", "blocks.{i}.narrow"),
    (map_norm, "encoder.layer.{i}.output.LayerNorm", "blocks.{i}.feedforward_norm"),
]
MASKED_LM_WEIGHTS: converter.WeightTable = [
    (map_linear, "cls.predictions.transform.dense", "task.transform"),
    (map_norm, "cls.predictions.transform.LayerNorm", "task.norm"),
    (WeightMapper.map_weight, "cls.predictions.bias", "task.head.bias"),
    (converter.check_tied, "cls.predictions.decoder.weight", "embedding.embeddings"),
    (converter.check_tied, "cls.predictions.decoder.bias", "task.head.bias"),
]


class BERTConverter(converter.TextConverter):
    heads: ClassVar = {
        "BertModel": tasks.Embedder,
        "BertForMaskedLM": tasks.MaskedLanguageModel,
        "BertForPreTraining": tasks.MaskedLanguageModel,
        "BertForSequenceClassification": tasks.Classifier,
        "BertForTokenClassification": tasks.Tagger,
    }
    supported_options: ClassVar = {"is_decoder": False, "tie_word_embeddings": True}
    weight_prefix = "bert."
    embedding_name = "embeddings.word_embeddings.weight"
    default_vocabulary_size = 30_522

    def convert_config(self, shapes: Shapes) -> Options:
        return {
            "width": self.config.get("hidden_size", 768),
            "num_layers": self.config.get("num_hidden_layers", 12),
            "num_heads": self.config.get("num_attention_heads", 12),
            "feedforward_width": self.config.get("intermediate_size", 3072),
            "max_length": self.config.get("max_position_embeddings", 512),
            "num_segments": self.config.get("type_vocab_size", 2),
            "pooler": "pooler.dense.weight" in shapes,
            "activation": converter.ACTIVATIONS[self.config.get("hidden_act", "gelu")],
            "norm_epsilon": self.config.get("layer_norm_eps", 1e-12),
            "dropout": self.config.get("hidden_dropout_prob", 0.1),
            "attention_dropout": self.config.get("attention_probs_dropout_prob", 0.1),
        }

    def create_network(self, options: Options, mapper: WeightMapper) -> BERT:
        network = BERT(**options)
        mapper.discard(r"embeddings\.position_ids")
        converter.map_table(mapper, NETWORK_WEIGHTS)
        converter.map_table(mapper, BLOCK_WEIGHTS, len(network.blocks))
        if network.pooler is not None:
            map_linear(mapper, "pooler.dense", "pooler")
        return network

    def read_tokenizer(self, vocabulary_size: int | None) -> Tokenizer:
        lower_case = bool(read_settings(self.directory).get("do_lower_case"))
        return read_word_pieces(self.directory, vocabulary_size, lower_case)

    def create_task(
        self, network: Any, tokenizer: Any, mapper: WeightMapper, options: Options
    ) -> Any:
        # A `BertModel` checkpoint may include the pre-training heads.
        has_head = "cls.predictions.bias" in mapper.unused_weights
        is_masked_lm = has_head or self.task_class is tasks.MaskedLanguageModel
        if self.is_labeling or self.has_modules or not is_masked_lm:
            return super().create_task(network, tokenizer, mapper, options)
        converter.map_table(mapper, MASKED_LM_WEIGHTS)
        if next_sentence := "cls.seq_relationship.weight" in mapper.unused_weights:
            map_linear(mapper, "cls.seq_relationship", "task.next_sentence")
        return tasks.MaskedLanguageModel(network, tokenizer, next_sentence)
