"""Generation for `Seq2Seq`: buckets the sources by length and decodes each batch in one graph."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tf_nlm.decoding.batch_compaction import run_loop_with_compaction
from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.decoding.loop import DecodingLoop, Hypotheses
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.models.encoder_decoder import EncoderDecoder
from tf_nlm.ops.function_cache import Signature
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.features import collate_sources, iterate_chunks, validate_source_list
from tf_nlm.preprocessing.sources import SourcePreprocessor, normalize_whitespace
from tf_nlm.text.tokenizer import Tokenizer

SORT_BUFFER_SIZE = 2048
MAX_BATCH_SIZE, MAX_BATCH_TOKENS = 160, 16_384
"""Limits on sources times beams, and on that product times the source length."""
DECODING_COST_TOKENS = 32
"""Added to each length for bucketing: in decoding, small batches cost more than padding does."""
MAX_LENGTH_RATIO, MAX_LENGTH_OFFSET = 3, 12
"""If source and target lengths are comparable, decoding stops at `ratio * length + offset`."""


class Beam(NamedTuple):
    ids: list[int]
    log_prob: float


def get_generation_limits(config: GenerationConfig) -> BatchLimits:
    """Returns the maximum number of sources, and of their tokens, in one batch."""
    return BatchLimits(
        max(1, MAX_BATCH_SIZE // config.num_beams), MAX_BATCH_TOKENS // config.num_beams
    )


def can_generate() -> bool:
    """Whether the backend is TensorFlow, whose loops alone allow shapes to change per step."""
    return bool(keras.backend.backend() == "tensorflow")


@dataclass(frozen=True)
class Seq2SeqRunner:
    network: EncoderDecoder
    tokenizer: Tokenizer
    preprocessor: SourcePreprocessor
    has_comparable_lengths: bool
    get_batch_limits: Callable[[BatchLimits], BatchLimits]

    def generate_beams(
        self, sources: Iterable[Any], config: GenerationConfig
    ) -> Iterator[list[Beam]]:
        """Yields each source's beams, the best first."""
        if not can_generate():
            raise ValueError(
                "a Seq2Seq trains on any Keras backend, but generates on TensorFlow only. "
                f"Received: backend={keras.backend.backend()!r}"
            )
        sources = list(validate_source_list(sources))
        pairs = zip(sources, self.preprocessor.preprocess(sources), strict=True)
        for chunk in iterate_chunks(SORT_BUFFER_SIZE, pairs):
            is_blank = [
                isinstance(source, str) and not normalize_whitespace(source) for source, _ in chunk
            ]
            arrays = [array for (_, array), blank in zip(chunk, is_blank, strict=True) if not blank]
            results = iter(self._generate_batches(arrays, config))
            yield from ([Beam([], 0.0)] if blank else next(results) for blank in is_blank)

    def decode(
        self, source: Tensor, padding_mask: Tensor, config: GenerationConfig, head: Any = None
    ) -> Hypotheses:
        """Decodes one batch, for both the Python API and the exports, which pass a `head`."""
        encoder_outputs, state = self.network.read(source, padding_mask)
        lengths = ops.sum(ops.cast(padding_mask, "int32"), axis=1)
        eos_id = self.tokenizer.eos_id
        suppressed_ids = config.get_suppressed_ids(self.tokenizer.unk_id)
        head = head or self.network.decoder.head

        def create_loop(static_inputs: list[Tensor]) -> DecodingLoop:
            def step(last_token_ids: Tensor, state: list[Tensor]) -> tuple[Tensor, Any]:
                hidden, state, _ = self.network.decoder(
                    last_token_ids[:, None], state, static_inputs[1:]
                )
                return ops.cast(head(hidden[:, 0]), "float32"), state

            max_lengths = None
            if self.has_comparable_lengths:
                max_lengths = MAX_LENGTH_RATIO * static_inputs[0] + MAX_LENGTH_OFFSET
            return DecodingLoop(step, eos_id, config, suppressed_ids, max_lengths=max_lengths)

        batch_inputs = [lengths, *encoder_outputs]
        loop_state = create_loop(batch_inputs).initialize_state(
            ops.full_like(lengths, eos_id), state
        )
        return run_loop_with_compaction(create_loop, batch_inputs, loop_state)

    def _generate_batches(self, arrays: list[Any], config: GenerationConfig) -> list[list[Beam]]:
        dummy_input = self.preprocessor.create_dummy_input()
        numeric_options = list(config.get_numeric_options().values())

        def decode(source: Tensor, padding_mask: Tensor, *tensors: Tensor) -> Hypotheses:
            return self.decode(source, padding_mask, config.replace_numeric_options(*tensors))

        signature: Signature = [
            ((None, None, *dummy_input.shape[1:]), dummy_input.dtype.name),
            ((None, None), "bool"),
            *(((), value.dtype.name) for value in numeric_options),
        ]
        function = self.preprocessor.function_cache.get_function(
            ("search", config.get_trace_key()), decode, signature
        )

        def generate_batch(batch: list[Any]) -> list[list[Beam]]:
            hypotheses = function(*collate_sources(batch).values(), *numeric_options)
            tokens, log_probs, lengths, _ = map(ops.convert_to_numpy, hypotheses)
            results: list[list[Beam]] = [[] for _ in batch]
            for row in np.flatnonzero(log_probs != -np.inf):  # A tiny vocabulary fills few beams.
                ids = tokens[row, : lengths[row]].tolist()
                results[row // config.num_beams].append(Beam(ids, float(log_probs[row])))
            return results

        costs = [len(array) + DECODING_COST_TOKENS for array in arrays]
        limits = self.get_batch_limits(get_generation_limits(config))
        # A decoding step has many small ops, each of which keeps only one core busy.
        return map_batches(generate_batch, arrays, costs, limits, thread_count=2)
