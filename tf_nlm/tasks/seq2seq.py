"""Sequence-to-sequence generation: translation, captioning and transcription."""

import functools
import itertools
import math
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_equal_lengths, check_option_names, validate_text_list
from tf_nlm.data.batches import Batch, BatchGenerator, create_token_batches
from tf_nlm.data.examples import Pair, iterate_texts, unzip_examples
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.data.media import AudioInput
from tf_nlm.decoding.config import MAX_NEW_TOKENS, GenerationConfig
from tf_nlm.inference.alignment import Alignment
from tf_nlm.inference.prediction import RowMetadata, add_row_metadata
from tf_nlm.inference.seq2seq import Seq2SeqRunner, can_generate
from tf_nlm.layers.embedding import VocabularyHead
from tf_nlm.losses.cross_entropy import SparseCategoricalCrossentropy
from tf_nlm.metrics.monitor import LOSS
from tf_nlm.models.encoder_decoder import DecoderNetwork, EncoderDecoder
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.features import collate_sources, validate_source_list
from tf_nlm.preprocessing.joined_audio import create_joined_batches, join_recordings
from tf_nlm.preprocessing.packing import Inputs, pad_sequences
from tf_nlm.preprocessing.sources import (
    AudioPreprocessor,
    ImagePreprocessor,
    SourcePreprocessor,
    TextPreprocessor,
    format_tokens,
    normalize_whitespace,
)
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.network_task import NetworkTask, bind_tokenizer
from tf_nlm.tasks.text_task import TextTask
from tf_nlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tf_nlm.training.recipe import TrainingConfig

GENERATION_OPTIONS = ("num_beams", "length_penalty", "max_new_tokens", "skip_unknown")


class Hypothesis(NamedTuple):
    """One beam search result. `log_prob` sums over its `tokens`, including the end token."""

    text: str
    log_prob: float
    tokens: int


@keras.saving.register_keras_serializable("tf_nlm")
class Seq2Seq(FusedLossMixin, NetworkTask):
    """Generates text from a source text, image or recording.

    The encoder's modality determines whether `translate`, `caption` or `transcribe` applies. Each
    accepts the options of `create_generation_config`. Calling the model on a batch of its `dataset`
    returns logits `[batch, time, vocabulary]`.

    Args:
        network: A `tf_nlm.models.EncoderDecoder`.
        tokenizer: The target tokenizer.
        source_tokenizer: The tokenizer of text sources. Defaults to `tokenizer`.
        label_smoothing: The label smoothing of the default loss.
        max_length: The maximum number of tokens in a source or a target.
        by_sentence: Whether `translate` processes each sentence separately, and copies a sentence
            with no letter or digit in the vocabulary.
        gradient: `"exact"` or `"sampled"`, as in `tf_nlm.ops.linear_cross_entropy`.

    Raises:
        TypeError: If `network` is not an `EncoderDecoder`, or `tokenizer` is not a `Tokenizer`.
        ValueError: If `max_length` is out of range, or the encoder cannot use `source_tokenizer`.
    """

    example_type = Pair
    monitor = LOSS  # Unlike BLEU or an error rate, it does not saturate early or late in a run.

    network: EncoderDecoder

    def __init__(
        self,
        network: EncoderDecoder,
        tokenizer: Tokenizer,
        source_tokenizer: Tokenizer | None = None,
        label_smoothing: float = 0.1,
        max_length: int = 256,
        by_sentence: bool = False,
        gradient: str = "exact",
        **kwargs: Any,
    ) -> None:
        if not (isinstance(network, EncoderDecoder) and isinstance(tokenizer, Tokenizer)):
            raise TypeError(
                "Seq2Seq takes a tf_nlm.models.EncoderDecoder and a tokenizer. "
                f"Received: network={type(network).__name__}, tokenizer={type(tokenizer).__name__}"
            )
        if source_tokenizer and (network.shared_embedding or network.modality != "text"):
            raise ValueError(
                "`source_tokenizer` requires a text encoder with an unshared embedding"
            )
        if not 1 <= max_length <= MAX_NEW_TOKENS:
            raise ValueError(f"max_length must lie in [1, {MAX_NEW_TOKENS}], not {max_length}")
        super().__init__(gradient, network=network, **kwargs)
        self.tokenizer = tokenizer
        self.source_tokenizer = source_tokenizer
        self.label_smoothing = label_smoothing
        self.max_length = max_length
        self.by_sentence = by_sentence
        bind_tokenizer(network, tokenizer)
        encoder, function_cache = network.encoder, self.function_cache
        if network.modality == "text":
            bind_tokenizer(encoder, source_tokenizer or tokenizer)
            self.preprocessor: SourcePreprocessor = TextPreprocessor(
                encoder, function_cache, source_tokenizer or tokenizer, max_length
            )
        else:
            preprocessor_classes = {"image": ImagePreprocessor, "audio": AudioPreprocessor}
            self.preprocessor = preprocessor_classes[network.modality](encoder, function_cache)
        is_comparable = network.modality != "image" and source_tokenizer is None
        self.runner = Seq2SeqRunner(
            network, tokenizer, self.preprocessor, is_comparable, self.get_batch_limits
        )
        self.build_from_inputs(
            self._collate_batch([self.preprocessor.create_dummy_input()], [[]])[0]
        )
        encoder.freeze_heads()

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.seq2seq import Seq2SeqSignatures

        return Seq2SeqSignatures

    @classmethod
    def from_encoder(
        cls, model: TextTask, decoder: DecoderNetwork, tokenizer: Tokenizer, **options: Any
    ) -> Self:
        """Creates a model whose encoder is a copy of a trained model's network.

        Args:
            model: Provides the encoder and the source tokenizer.
            decoder: A new decoder network.
            tokenizer: The target tokenizer.
            **options: Other constructor arguments.
        """
        network = EncoderDecoder(model.copy_network(), decoder)
        return cls(network, tokenizer, model.tokenizer, **options)

    @property
    def head(self) -> VocabularyHead:
        """The decoder's vocabulary projection."""
        return self.network.decoder.head

    def get_task_config(self) -> dict[str, Any]:
        names = ("label_smoothing", "max_length", "by_sentence", "gradient")
        return {name: getattr(self, name) for name in names}

    # ---- Training ----

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        arguments = inputs["source"], inputs["padding_mask"], inputs["target"]
        return self.network(*arguments, training=training)[0]

    def get_default_loss(self) -> Any:
        return SparseCategoricalCrossentropy(label_smoothing=self.label_smoothing)

    def adapt(self, targets: Iterable[str]) -> None:
        """Initializes the output bias of a new model from the token frequencies of `targets`."""
        self.head.initialize_unigram_bias(self.tokenizer.encode_stream(targets))

    @classmethod
    def get_tokenizer_texts(
        cls, network: Network, examples: Iterable[Any]
    ) -> dict[str, Iterable[str]]:
        targets, sources = iterate_texts(examples), (str(pair.source) for pair in examples)
        if not network.parts or network.modality != "text":
            return {"tokenizer": targets}
        if network.shared_embedding:
            return {"tokenizer": itertools.chain(sources, targets)}
        return {"tokenizer": targets, "source_tokenizer": sources}

    def filter_examples(self, examples: Iterable[Any]) -> Iterable[Any]:
        """Drops blank and overlong pairs, which any large translation or caption corpus has.

        Raises:
            ValueError: If no pair remains.
        """
        if self.network.modality == "audio":
            return examples
        if usable_pairs := [pair for pair in examples if self.can_encode(*pair)]:
            return usable_pairs
        raise ValueError(
            f"each pair has a side that is blank or longer than {self.max_length} tokens"
        )

    def adapt_to_examples(self, examples: Iterable[Any]) -> None:
        self.adapt(iterate_texts(examples))

    def create_batches(self, examples: Iterable[Any], config: "TrainingConfig") -> BatchGenerator:
        if self.network.modality == "audio":
            create_batches = functools.partial(super().create_batches, config=config)
            return create_joined_batches(create_batches, examples, config.most_joined)
        sources, targets = unzip_examples(examples)
        max_tokens = config.batch_tokens or math.inf
        return self.create_batch_generator(sources, targets, config.batch_size, max_tokens)

    def prepare_evaluation(
        self, examples: Iterable[Any], config: "TrainingConfig"
    ) -> Iterable[Any]:
        if self.network.modality == "audio":
            return join_recordings(examples, config.most_joined)
        return self.filter_examples(examples)

    def measure_examples(self, examples: Iterable[Any]) -> dict[str, Any]:
        if can_generate():
            return super().measure_examples(examples)
        sources, targets = unzip_examples(examples)
        dataset = self.dataset(sources, targets, shuffle=False)
        return {"loss": float(self.evaluate(dataset, verbose=0))}

    def dataset(
        self,
        sources: Iterable[Any],
        targets: Iterable[str],
        batch_size: int = 256,
        batch_tokens: float = 1024,
        shuffle: bool = True,
    ) -> Any:
        """Creates a dataset for `fit`, `evaluate` and `predict`.

        Args:
            sources: Texts, images or recordings, according to the encoder.
            targets: The target text of each source.
            batch_size: The maximum number of pairs in a batch.
            batch_tokens: The maximum number of tokens on either side of a batch, padding included.
            shuffle: Whether to shuffle and bucket by length.

        Raises:
            ValueError: If the counts differ, or a source or target is too long.
        """
        return create_dataset(
            self.create_batch_generator(sources, targets, batch_size, batch_tokens), shuffle
        )

    def create_batch_generator(
        self,
        sources: Iterable[Any],
        targets: Iterable[str],
        batch_size: int,
        batch_tokens: float = math.inf,
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        sources = list(validate_source_list(sources))
        ids = list(map(self.encode_target, validate_text_list(targets)))
        check_equal_lengths(sources, ids, "targets")
        if overlong := [ordinal for ordinal, x in enumerate(ids, 1) if len(x) >= self.max_length]:
            raise ValueError(
                f"target {overlong[0]} has more than the model's {self.max_length} tokens"
            )
        arrays = list(self.preprocessor.preprocess(sources))
        is_text = self.network.modality == "text"
        lengths = [
            max(len(source) if is_text else 0, len(target) + 1)
            for source, target in zip(arrays, ids, strict=True)
        ]

        def collate(indices: list[int]) -> Batch:
            batch = self._collate_batch([arrays[i] for i in indices], [ids[i] for i in indices])
            return add_row_metadata(batch, [RowMetadata(i, 0, len(ids[i]) + 1) for i in indices])

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            return list(
                map(collate, create_token_batches(lengths, batch_size, batch_tokens, random))
            )

        return generate_batches

    def can_encode(self, source: Any, target: str) -> bool:
        """Returns whether neither `source` nor `target` is blank or too long."""
        target_length = len(self.encode_target(target))
        return 0 < target_length < self.max_length and self.preprocessor.can_encode(source)

    def encode_target(self, text: str) -> list[int]:
        """Returns the ids of a target `text`, without the end token."""
        return self.tokenizer.encode_without_special_tokens(normalize_whitespace(text))

    def _collate_batch(self, sources: list[Any], targets: list[list[int]]) -> Batch:
        eos_id = self.tokenizer.eos_id
        inputs = collate_sources(sources)
        inputs["target"] = pad_sequences([[eos_id, *ids] for ids in targets], eos_id)
        return inputs, pad_sequences([[*ids, eos_id] for ids in targets], IGNORE)

    # ---- Generation ----

    def translate(self, texts: Iterable[str], num_beams: int = 5, **options: Any) -> list[str]:
        """Returns the translation of each text. A blank text gives an empty string.

        Args:
            texts: Strings.
            num_beams: The beam width. 1 selects greedy decoding.
            **options: See `create_generation_config`.

        Raises:
            ValueError: If the encoder is not a text encoder, or a text is too long.
        """
        return self._generate_texts("translate", texts, num_beams=num_beams, **options)

    def caption(
        self, image_paths: Iterable[str | os.PathLike[str]], num_beams: int = 5, **options: Any
    ) -> list[str]:
        """Returns a caption for each image file. See `translate` for the options.

        Raises:
            ValueError: If the encoder is not an image encoder, or a file is invalid.
        """
        return self._generate_texts("caption", image_paths, num_beams=num_beams, **options)

    def transcribe(
        self, wav_paths: Iterable[AudioInput], num_beams: int = 5, **options: Any
    ) -> list[str]:
        """Transcribes each file or `tf_nlm.data.Sound`. See `translate` for the options.

        Raises:
            ValueError: If the encoder is not an audio encoder, or a recording is invalid.
        """
        return self._generate_texts("transcribe", wav_paths, num_beams=num_beams, **options)

    def n_best(self, sources: Iterable[Any], **options: Any) -> list[list[Hypothesis]]:
        """Returns each source's beam hypotheses, best first. Ignores `by_sentence`."""
        return [
            [Hypothesis(self._decode_ids(ids), log_prob, len(ids)) for ids, log_prob in beams]
            for beams in self.runner.generate_beams(
                sources, self.create_generation_config(**options)
            )
        ]

    def align(self, source: Any, target: str | None = None, **options: Any) -> Alignment:
        """Returns the attention weights between a source and a target text.

        Args:
            source: One text, image or recording.
            target: Defaults to the best generated hypothesis.
            **options: See `create_generation_config`. Used only if `target` is `None`.
        """
        if target is None:
            (beams,) = self.runner.generate_beams(
                [source], self.create_generation_config(**options)
            )
            ids = [token for token in beams[0].ids if token != self.tokenizer.eos_id]
        else:
            ids = self.encode_target(target)
        (array,) = self.preprocessor.preprocess([source])
        weights = self.run_traced(
            self._compute_attention_weights, self._collate_batch([array], [ids])[0]
        )[0]
        tokens = [*format_tokens(self.tokenizer, ids), "(end)"]
        return Alignment(
            target=tokens, weights=weights, **self.preprocessor.describe_source(source, array)
        )

    def measure(self, sources: Iterable[Any], targets: Iterable[str], **options: Any) -> Any:
        """Returns the BLEU of the generated texts against `targets`, or for audio the error rates.

        A repeated image counts once, with all its captions as references.
        """
        sources, targets = list(validate_source_list(sources)), list(validate_text_list(targets))
        check_equal_lengths(sources, targets, "targets")
        generate = functools.partial(self._generate_texts, self.preprocessor.method_name, **options)
        return self.preprocessor.score(
            generate, sources, list(map(self.tokenizer.normalize_text, targets))
        )

    def create_generation_config(
        self,
        num_beams: int = 5,
        length_penalty: float = 1.0,
        max_new_tokens: int | None = None,
        skip_unknown: bool = True,
        **others: Any,
    ) -> GenerationConfig:
        """Validates the generation options and returns a `tf_nlm.decoding.GenerationConfig`.

        Args:
            num_beams: The beam width. 1 selects greedy decoding.
            length_penalty: The exponent of the length normalization of beam scores.
            max_new_tokens: The maximum number of tokens to generate. Defaults to `max_length`.
            skip_unknown: Whether to suppress the unknown token.

        Raises:
            ValueError: If an option is unknown or out of range.
        """
        check_option_names("option of a Seq2Seq", others, GENERATION_OPTIONS)
        token_limit = self.max_length if max_new_tokens is None else max_new_tokens
        return GenerationConfig(
            token_limit,
            num_beams=num_beams,
            length_penalty=length_penalty,
            skip_unknown=skip_unknown,
        )

    def require_method(self, verb: str) -> None:
        """Raises `ValueError` unless `verb` is the generation method for this encoder."""
        if verb != (supported_method := self.preprocessor.method_name):
            raise ValueError(f"with its encoder, this model can {supported_method} but not {verb}")

    def _generate_texts(
        self, method_name: str, sources: Iterable[Any], **options: Any
    ) -> list[str]:
        self.require_method(method_name)
        config = self.create_generation_config(**options)

        def generate(sources: Iterable[Any]) -> list[str]:
            return [
                self._decode_ids(beams[0].ids)
                for beams in self.runner.generate_beams(sources, config)
            ]

        if self.by_sentence and isinstance(self.preprocessor, TextPreprocessor):
            return self.preprocessor.translate_sentences(
                generate, list(validate_source_list(sources))
            )
        return generate(sources)

    def _decode_ids(self, ids: list[int]) -> str:
        return normalize_whitespace(
            self.tokenizer.decode(x for x in ids if x != self.tokenizer.eos_id)
        )

    def _compute_attention_weights(self, inputs: Inputs) -> Tensor:
        arguments = inputs["source"], inputs["padding_mask"], inputs["target"]
        return ops.cast(self.network(*arguments)[1], "float32")
