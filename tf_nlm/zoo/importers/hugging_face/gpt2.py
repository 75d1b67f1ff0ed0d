"""The converter for GPT-2."""

from typing import ClassVar

import numpy as np

from tf_nlm import tasks
from tf_nlm.models import GPT
from tf_nlm.models.size_limits import Shapes
from tf_nlm.text import Tokenizer
from tf_nlm.zoo.importers.generation import read_generation_options
from tf_nlm.zoo.importers.hugging_face import converter
from tf_nlm.zoo.importers.sentence_transformers import read_settings
from tf_nlm.zoo.importers.tokenizers import read_byte_pairs
from tf_nlm.zoo.importers.weight_mapper import WeightMapper, check_supported_options


def _map_conv1d(mapper: WeightMapper, source_name: str, target_name: str) -> None:
    """The `Conv1D` of transformers is a dense layer with Keras's layout."""
    mapper.map_weight(f"{source_name}.weight", f"{target_name}.kernel")
    mapper.map_weight(f"{source_name}.bias", f"{target_name}.bias")


def _split_attention(mapper: WeightMapper, source_name: str, target_name: str) -> None:
    width = mapper.mapped_weights["embedding.embeddings"].shape[1]
    for source_suffix, target_suffix in (("weight", "kernel"), ("bias", "bias")):
        fused = mapper.pop_weight(f"{source_name}.{source_suffix}")
        query, key_value = np.split(fused, [width], axis=-1)
        mapper.mapped_weights[f"{target_name}.query.{target_suffix}"] = query
        mapper.mapped_weights[f"{target_name}.key_and_value.{target_suffix}"] = key_value


NETWORK_WEIGHTS: converter.WeightTable = [
    (WeightMapper.map_weight, "wte.weight", "embedding.embeddings"),
    (WeightMapper.map_weight, "wpe.weight", "positions.embeddings"),
    (converter.map_norm, "ln_f", "norm"),
]
BLOCK_WEIGHTS: converter.WeightTable = [
    (converter.map_norm, "h.{i}.ln_1", "blocks.{i}.attention_norm"),
    (converter.map_norm, "h.{i}.ln_2", "blocks.{i}.feedforward_norm"),
    (_split_attention, "h.{i}.attn.c_attn", "blocks.{i}.attention"),
    (_map_conv1d, "h.{i}.attn.c_proj", "blocks.{i}.attention.merge"),
    (_map_conv1d, "h.{i}.mlp.c_fc", "blocks.{i}.widen"),
    (_map_conv1d, "h.{i}.mlp.c_proj", "blocks.{i}.narrow"),
]


class GPT2Converter(converter.TextConverter):
    heads: ClassVar = {
        "GPT2LMHeadModel": tasks.LanguageModel,
        "GPT2Model": tasks.LanguageModel,
        "GPT2ForSequenceClassification": tasks.Classifier,
        "GPT2ForTokenClassification": tasks.Tagger,
    }
    weight_prefix = "transformer."
    embedding_name = "wte.weight"
    default_vocabulary_size = 50_257

    def convert_config(self, shapes: Shapes) -> converter.Options:
        config = self.config
        is_language_model = config["architectures"] == "GPT2LMHeadModel"
        return {
            "width": config.get("n_embd", 768),
            "num_layers": config.get("n_layer", 12),
            "num_heads": config.get("n_head", 12),
            "feedforward_width": config.get("n_inner"),
            "max_length": config.get("n_positions", 1024),
            "activation": converter.ACTIVATIONS[config.get("activation_function", "gelu_new")],
            "norm_epsilon": config.get("layer_norm_epsilon", 1e-5),
            "dropout": config.get("resid_pdrop", 0.1),
            "attention_dropout": config.get("attn_pdrop", 0.1),
            "input_dropout": config.get("embd_pdrop", 0.1),
            "tied": config.get("tie_word_embeddings", True) or not is_language_model,
        }

    def create_network(self, options: converter.Options, mapper: WeightMapper) -> GPT:
        network = GPT(**options)
        mapper.discard(r"h\.\d+\.attn\.(masked_)?bias")  # The causal mask.
        converter.map_table(mapper, NETWORK_WEIGHTS)
        converter.map_table(mapper, BLOCK_WEIGHTS, len(network.blocks))
        if network.tied:
            converter.check_tied(mapper, "lm_head.weight", "embedding.embeddings")
        else:
            mapper.map_weight("lm_head.weight", "head.output_embeddings")
        return network

    def read_tokenizer(self, vocabulary_size: int | None) -> Tokenizer:
        check_supported_options(self.origin, read_settings(self.directory), do_lower_case=False)
        return read_byte_pairs(
            self.directory,
            vocabulary_size,
            self.config.get("eos_token_id"),
            classifies_pairs=self.task_class is tasks.Classifier,
            pad_id=self.config.get("pad_token_id"),
        )

    def read_task_options(self, tokenizer: Tokenizer) -> converter.Options:
        if self.is_labeling or self.has_modules:
            return super().read_task_options(tokenizer)
        prefix, suffix = map(tokenizer.convert_ids_to_tokens, tokenizer.get_special_token_ids())
        if len(prefix) > 1 or suffix:
            raise ValueError(
                f"{self.origin} has a post_processor or add_eos_token that puts {prefix} before a "
                f"prompt and {suffix} after it; a language model supports one token before it and "
                "none after"
            )
        return read_generation_options(self.directory, self.config, tokenizer, self.origin)
