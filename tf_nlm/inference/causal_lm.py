"""Scoring and generation for causal language models, shared by the Python API and the exports.

`ids` is `[batch, length]`. Each row has `eos_id` as its start token, then `lengths` ids, and is
padded with at least one `eos_id`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import Ids
from tf_nlm.data.stream import TokenStream, slice_with_bos
from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.decoding.loop import DecodingLoop, DecodingState, StepFunction, apply_repetition_penalty
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.function_cache import FunctionCache, Signature
from tf_nlm.ops.tensors import Tensor
from tf_nlm.text.tokenizer import Tokenizer

RECURRENT_WINDOW_LENGTH = 4096
BATCH_SIGNATURE: Signature = [((None, None), "int32"), ((None,), "int32")]


@dataclass(frozen=True)
class CausalLMRunner:
    network: CausalNetwork
    tokenizer: Tokenizer
    function_cache: FunctionCache
    end_ids: Sequence[int]
    suppressed_ids: Sequence[int]

    @property
    def has_prompt_start_token(self) -> bool:
        """Whether a start token precedes each prompt."""
        return self.tokenizer.prompt_start_id is not None

    @property
    def unprinted_ids(self) -> list[int]:
        """The padding and the special end tokens, which are not part of a continuation's text."""
        special_tokens = getattr(self.tokenizer, "special_tokens", ())
        special_ids = (x for x in self.end_ids if self.tokenizer.vocabulary[x] in special_tokens)
        return [self.tokenizer.eos_id, *special_ids]

    def compute_window_losses(
        self, ids: Tensor, *state: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the losses of unpadded `ids[:, 1:]`, the hidden states and the next state."""
        hidden, new_state = self.network(ids[:, :-1], list(state))
        return self.network.head.loss(ids[:, 1:], hidden, reduction="none"), hidden, new_state

    def compute_stream_losses(self, stream: TokenStream) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the losses `[1, length]` and hidden states of each window of `stream`."""
        if self.network.max_length:
            yield from self._compute_sliding_window_losses(stream, self.network.max_length)
            return
        state = self.network.initial_state(1)
        signature: Signature = [((1, None), "int32"), *_create_signature(state, state)]
        compute_window_losses = self.function_cache.get_function(
            "losses", self.compute_window_losses, signature, has_static_shapes=True
        )
        for start in range(0, len(stream), RECURRENT_WINDOW_LENGTH):
            ids = slice_with_bos(
                self.tokenizer.eos_id, stream, start, start + RECURRENT_WINDOW_LENGTH + 1
            )
            losses, hidden, state = compute_window_losses(ids[None], *state)
            yield losses, hidden

    def _compute_sliding_window_losses(
        self, stream: TokenStream, window_length: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each window after the first scores its second half, with its first half as context."""

        def compute_losses(ids: Tensor, context_length: int) -> tuple[Tensor, Tensor]:
            hidden = self.network(ids[:, :-1], self.network.initial_state(1))[0][:, context_length:]
            labels = ids[:, context_length + 1 :]
            return self.network.head.loss(labels, hidden, reduction="none"), hidden

        scored_count = 0
        while scored_count < len(stream):
            start = max(0, scored_count - window_length // 2)
            function = self.function_cache.get_function(
                ("slide", scored_count - start),
                functools.partial(compute_losses, context_length=scored_count - start),
                [((1, None), "int32")],
                has_static_shapes=True,
            )
            ids = slice_with_bos(self.tokenizer.eos_id, stream, start, start + window_length + 1)
            yield function(ids[None])
            scored_count = start + window_length

    def score(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each sentence's log probability, including its end token, and its OOV count.

        A long sentence is split into the same windows as in `compute_stream_losses`.
        """
        batch_size = ops.shape(ids)[0]
        max_length = self.network.max_length
        window_length = max_length or RECURRENT_WINDOW_LENGTH
        overlap = (max_length or 0) // 2

        def score_window(
            scored_count: Tensor, totals: Tensor, *state: Tensor
        ) -> tuple[Tensor, ...]:
            start = ops.maximum(scored_count - overlap, 0)
            window = ids[:, start : start + window_length + 1]
            hidden, new_state = self.network(
                window[:, :-1],
                self.network.initial_state(batch_size) if max_length else list(state),
            )
            positions = start + ops.arange(ops.shape(hidden)[1])
            is_scored = ops.logical_and(positions >= scored_count, positions <= lengths[:, None])
            totals += self._sum_losses(window[:, 1:], hidden, is_scored)
            return start + window_length, totals, *([] if max_length else new_state)

        state = [] if max_length else self.network.initial_state(batch_size)
        totals = _loop_until(
            ops.shape(ids)[1] - 1, score_window, ops.zeros((batch_size, 2), "float32"), *state
        )[0]
        return -totals[:, 0], ops.cast(totals[:, 1], "int32")

    def _sum_losses(self, labels: Tensor, hidden: Tensor, is_scored: Tensor) -> Tensor:
        """Returns `[batch, 2]`: the total loss and the OOV count at the scored positions."""
        batch_size, sequence_length = ops.shape(labels)
        (indices,) = ops.nonzero(ops.reshape(is_scored, [-1]))
        labels = ops.take(ops.reshape(labels, [-1]), indices)
        hidden = ops.take(ops.reshape(hidden, (-1, hidden.shape[-1])), indices, axis=0)
        losses = self.network.head.loss(labels, hidden, reduction="none")
        # An unknown word is only one of the many that share <unk>'s probability.
        unk_id = -1 if self.tokenizer.unk_id is None else self.tokenizer.unk_id
        is_unknown = ops.cast(labels == unk_id, "float32")
        losses += is_unknown * ops.log(float(self.tokenizer.vocabulary_size))
        return ops.segment_sum(
            ops.stack([losses, is_unknown], axis=1), indices // sequence_length, batch_size
        )

    def compute_next_log_probs(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Returns the next token's log probabilities for each prompt, `[batch, vocabulary]`."""
        logits, _ = self._run_step(*self._prefill(*self._prepare_prompts(ids, lengths)))
        return ops.log_softmax(logits)

    def run_decoding_loop(
        self, ids: Tensor, lengths: Tensor, uniform_samples: Tensor, config: GenerationConfig
    ) -> Tensor:
        """Returns the best continuations, `[batch, max_new_tokens]`, padded with `eos_id`."""
        loop = self.create_decoding_loop(config)
        hypotheses = loop.run_loop(self.initialize_state(ids, lengths, config), uniform_samples)
        return hypotheses.tokens[:: config.num_beams]

    def generate_ids(
        self, ids: Ids, lengths: Ids, uniform_samples: Any, config: GenerationConfig
    ) -> Ids:
        """Calls `run_decoding_loop`, traced once for all values of the numeric options."""

        def generate_with_options(
            ids: Tensor, lengths: Tensor, uniform_samples: Tensor, *tensors: Tensor
        ) -> Tensor:
            return self.run_decoding_loop(
                ids, lengths, uniform_samples, config.replace_numeric_options(*tensors)
            )

        numeric_options = list(config.get_numeric_options().values())
        signature: Signature = [*BATCH_SIGNATURE, ((None, None), "float32")]
        signature += _create_signature(numeric_options, numeric_options)
        function = self.function_cache.get_function(
            ("generate", config.get_trace_key()), generate_with_options, signature
        )
        return np.asarray(
            ops.convert_to_numpy(function(ids, lengths, uniform_samples, *numeric_options))
        )

    def stream_ids(self, ids: Ids, lengths: Ids, config: GenerationConfig) -> Iterator[int]:
        """Yields one prompt's continuation. The first step is eager, so it needs no trace."""
        loop = self.create_decoding_loop(config)
        uniform_samples = config.sample_uniform(1)
        loop_state = self.initialize_state(
            ops.convert_to_tensor(ids), ops.convert_to_tensor(lengths), config
        )
        if not loop.is_unfinished(loop_state):
            return
        initial_state = loop_state
        loop_state = loop.decode_step(loop_state, uniform_samples)
        numeric_options = list(config.get_numeric_options().values())
        structure = uniform_samples, numeric_options, initial_state

        def decode_step(*tensors: Tensor) -> DecodingState:
            uniform_samples, options, loop_state = keras.tree.pack_sequence_as(structure, tensors)
            step_loop = self.create_decoding_loop(config.replace_numeric_options(*options))
            return step_loop.decode_step(loop_state, uniform_samples)

        tensors = keras.tree.flatten((uniform_samples, numeric_options, loop_state))
        signature = _create_signature(tensors, keras.tree.flatten(structure))
        for index, tensor in enumerate(tensors):
            # The width of these two depends on `max_new_tokens`.
            if tensor is uniform_samples or tensor is loop_state.hypotheses.tokens:
                signature[index] = (1, None), signature[index][1]
        while True:
            if (token := int(loop_state.last_token_ids[0])) not in self.unprinted_ids:
                yield token
            is_finished = bool(loop_state.hypotheses.is_finished[0])
            if is_finished or int(loop_state.position) == config.max_new_tokens:
                return
            function = self.function_cache.get_function(
                ("extend", config.get_trace_key()), decode_step, signature
            )
            loop_state = function(
                *keras.tree.flatten((uniform_samples, numeric_options, loop_state))
            )

    def create_decoding_loop(self, config: GenerationConfig) -> DecodingLoop:
        step: StepFunction = self._run_step
        if config.has_repetition_penalty:
            step = apply_repetition_penalty(step, config.repetition_penalty)
        suppressed_ids = [*self.suppressed_ids, *config.get_suppressed_ids(self.tokenizer.unk_id)]
        eos_id = self.tokenizer.eos_id
        return DecodingLoop(
            step, eos_id, config, suppressed_ids, is_scored=False, stop_ids=self.end_ids
        )

    def initialize_state(
        self, ids: Tensor, lengths: Tensor, config: GenerationConfig
    ) -> DecodingState:
        prompts, last_positions = self._prepare_prompts(ids, lengths)
        last_token_ids, state = self._prefill(prompts, last_positions)
        if config.has_repetition_penalty:
            vocabulary_size = self.tokenizer.vocabulary_size
            prompt_mask = ops.arange(ops.shape(prompts)[1]) <= last_positions[:, None]
            counts = ops.bincount(
                ops.where(prompt_mask, prompts, vocabulary_size), minlength=vocabulary_size + 1
            )[:, :vocabulary_size]
            seen_token_mask = counts > 0
            eos_id = self.tokenizer.eos_id
            # `eos_id` starts every prompt, and must stay unpenalized so that it can end one.
            if self.tokenizer.line_end_id == eos_id:
                seen_token_mask = ops.logical_and(
                    seen_token_mask, ops.arange(vocabulary_size) != eos_id
                )
            state = [*state, ops.reshape(seen_token_mask, (-1, vocabulary_size))]
        return self.create_decoding_loop(config).initialize_state(last_token_ids, state)

    def _prepare_prompts(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the network's input ids and the position of each row's last token."""
        if (start_id := self.tokenizer.prompt_start_id) is not None:
            return ops.pad(ids[:, 1:], [(0, 0), (1, 0)], constant_values=start_id), lengths
        return ids[:, 1:], ops.maximum(lengths - 1, 0)  # An empty prompt keeps one `eos_id`.

    def _prefill(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns each prompt's last token and the state before it."""
        batch_size, sequence_length = ops.shape(ids)
        sequence_length = ops.maximum(sequence_length - 1, 1)
        is_before_last = ops.arange(sequence_length) < lengths[:, None]
        prefixes = ids[:, :sequence_length]
        state = self.network.initial_state(batch_size)

        def prefill_window(start: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
            end = start + RECURRENT_WINDOW_LENGTH
            _, new_state = self.network(
                prefixes[:, start:end], list(state), is_before_last[:, start:end]
            )
            return end, *new_state

        if self.network.max_length:
            _, state = self.network(prefixes, state, is_before_last)
        else:
            state = _loop_until(sequence_length, prefill_window, *state)
        return ops.take_along_axis(ids, lengths[:, None], axis=1)[:, 0], state

    def _run_step(self, last_token_ids: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden, state = self.network(last_token_ids[:, None], state)
        return ops.cast(self.network.head(hidden[:, 0]), "float32"), state


def _loop_until(end: Tensor, step: Callable[..., Any], *values: Tensor) -> list[Tensor]:
    """Repeats `position, *values = step(position, *values)` from position 0 until `end`."""
    position = ops.array(0, "int32")
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        def step_with_static_shapes(*tensors: Tensor) -> list[Tensor]:
            """A plugin's state may lose its static shape, which the loop must preserve."""
            pairs = zip(step(*tensors), tensors, strict=True)
            return [ops.reshape(new, ops.shape(old)) for new, old in pairs]

        # Parallel iterations would hold the activations of ten windows at once.
        _, *results = tf.while_loop(
            lambda position, *_: position < end,
            step_with_static_shapes,
            [position, *values],
            parallel_iterations=1,
        )
        return list(results)
    while position < end:  # The windows differ in shape, which JAX's own loop forbids.
        position, *values = step(position, *values)
    return list(values)


def _create_signature(tensors: Sequence[Tensor], previous_tensors: Sequence[Tensor]) -> Signature:
    """Returns a signature with `None` on each axis whose size differs from `previous_tensors`."""
    return [
        (
            tuple(a if a == b else None for a, b in zip(x.shape, old.shape, strict=True)),
            keras.backend.standardize_dtype(x.dtype),
        )
        for x, old in zip(tensors, previous_tensors, strict=True)
    ]
