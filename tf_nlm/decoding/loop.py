"""The decoding loop. It depends only on a step function and a state, and runs inside a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.ops.cross_entropy import softmax_cross_entropy
from tf_nlm.ops.tensors import Tensor

StepFunction = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
"""Maps token ids `[rows]` and a state to float32 logits `[rows, vocabulary]` and a state."""

NEGATIVE_INFINITY = float("-inf")
TOP_K_GROUP_SIZE = 40


class Hypotheses(NamedTuple):
    """`num_beams` rows for each prompt, the best first."""

    tokens: Tensor  # [rows, max_new_tokens], padded with `eos_id`
    log_probs: Tensor  # [rows]
    lengths: Tensor  # [rows], the end token included
    is_finished: Tensor  # [rows]


class DecodingState(NamedTuple):
    position: Tensor
    last_token_ids: Tensor  # [rows]
    state: list[Tensor]
    hypotheses: Hypotheses


@dataclass(frozen=True)
class DecodingLoop:
    """Extends each row until `eos_id` or `config.max_new_tokens`.

    `uniform_samples`, `[prompts, max_new_tokens]` in [0, 1), is the only source of randomness.

    Attributes:
        suppressed_ids: Never generated. The other tokens' log probabilities are not renormalized.
        is_scored: If false, one beam leaves `log_probs` at 0, which saves a pass over the logits.
        max_lengths: An optional token limit for each prompt, `[prompts]`.
        stop_ids: If not empty, these ids finish a row, and `eos_id` only pads it.
    """

    step: StepFunction
    eos_id: int
    config: GenerationConfig
    suppressed_ids: Sequence[int] = ()
    is_scored: bool = True
    max_lengths: Tensor | None = None
    stop_ids: Sequence[int] = ()

    def initialize_state(self, last_token_ids: Tensor, state: list[Tensor]) -> DecodingState:
        """Returns the initial state, from each prompt's last token and the state before it."""
        num_beams = self.config.num_beams
        if num_beams > 1:
            last_token_ids, *state = (
                ops.repeat(x, num_beams, axis=0) for x in (last_token_ids, *state)
            )
        row_count = ops.shape(last_token_ids)[0]
        hypotheses = Hypotheses(
            tokens=ops.full((row_count, self.config.max_new_tokens), self.eos_id, "int32"),
            # A prompt's beams are initially identical, so only one of them may be extended.
            log_probs=ops.where(ops.arange(row_count) % num_beams == 0, 0.0, NEGATIVE_INFINITY),
            lengths=ops.zeros((row_count,), "int32"),
            is_finished=ops.zeros((row_count,), "bool"),
        )
        return DecodingState(ops.array(0, "int32"), last_token_ids, state, hypotheses)

    def is_unfinished(self, loop_state: DecodingState) -> Tensor:
        is_below_limit = loop_state.position < self.config.max_new_tokens
        return ops.logical_and(
            is_below_limit, ops.logical_not(ops.all(loop_state.hypotheses.is_finished))
        )

    def run_loop(self, loop_state: DecodingState, uniform_samples: Tensor) -> Hypotheses:
        *_, hypotheses = ops.while_loop(
            lambda *fields: self.is_unfinished(DecodingState(*fields)),
            lambda *fields: tuple(self.decode_step(DecodingState(*fields), uniform_samples)),
            tuple(loop_state),
        )
        return Hypotheses(*hypotheses)

    def decode_step(self, loop_state: DecodingState, uniform_samples: Tensor) -> DecodingState:
        """Extends each hypothesis by one token."""
        position, last_token_ids, state, hypotheses = loop_state
        config = self.config
        logits, state = self.step(last_token_ids, state)
        lengths = hypotheses.lengths + ops.cast(ops.logical_not(hypotheses.is_finished), "int32")
        tokens, is_finished = hypotheses.tokens, hypotheses.is_finished
        # A finished row is frozen: it can only repeat `eos_id`, with log probability 0.
        if config.num_beams > 1:
            candidates, log_probs = self._select_candidates(logits)  # [rows, candidates]
            finished_log_probs = ops.where(
                ops.arange(candidates.shape[1]) == 0, 0.0, NEGATIVE_INFINITY
            )
            candidates = ops.where(hypotheses.is_finished[:, None], self.eos_id, candidates)
            total_log_probs = ops.where(
                hypotheses.is_finished[:, None], finished_log_probs, log_probs
            )
            total_log_probs += hypotheses.log_probs[:, None]
            best_indices = _select_best_extensions(total_log_probs, lengths, config)
            last_token_ids, total_log_probs = (
                ops.take(ops.reshape(x, [-1]), best_indices) for x in (candidates, total_log_probs)
            )
            beam_indices = best_indices // candidates.shape[1]
            lengths, tokens, is_finished, *state = (
                ops.take(x, beam_indices, 0) for x in (lengths, tokens, is_finished, *state)
            )
        else:  # Only the chosen token's probability is needed, which saves passes over the logits.
            if config.is_sampling:
                last_token_ids = _sample_tokens(
                    self._suppress_tokens(logits),
                    config,
                    ops.take(uniform_samples, position, axis=1),
                )
            else:
                # Keras's argmax makes several passes, to tell -0 from 0.
                last_token_ids = ops.top_k(self._suppress_tokens(logits), 1)[1][:, 0]
            total_log_probs = hypotheses.log_probs
            if self.is_scored:
                total_log_probs -= ops.where(
                    hypotheses.is_finished, 0.0, softmax_cross_entropy(last_token_ids, logits)
                )
            last_token_ids = ops.where(hypotheses.is_finished, self.eos_id, last_token_ids)
        for stop_id in self.stop_ids or [self.eos_id]:
            is_finished = ops.logical_or(is_finished, last_token_ids == stop_id)
        if self.max_lengths is not None:
            max_lengths = ops.repeat(self.max_lengths, config.num_beams)
            is_finished = ops.logical_or(is_finished, lengths >= max_lengths)
        extended = Hypotheses(
            tokens=ops.where(
                ops.arange(ops.shape(tokens)[1]) == position, last_token_ids[:, None], tokens
            ),
            log_probs=total_log_probs,
            lengths=lengths,
            is_finished=is_finished,
        )
        return DecodingState(position + 1, last_token_ids, state, extended)

    def _select_candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's `num_beams` most probable tokens and their log probabilities."""
        count = min(self.config.num_beams, logits.shape[1])
        top_logits, tokens = _select_top_k(self._suppress_tokens(logits), count)
        top_loss = softmax_cross_entropy(tokens[:, 0], logits)
        return tokens, top_logits - top_logits[:, :1] - top_loss[:, None]

    def _suppress_tokens(self, scores: Tensor) -> Tensor:
        if not self.suppressed_ids:
            return scores
        return ops.where(
            np.isin(np.arange(scores.shape[1]), self.suppressed_ids), NEGATIVE_INFINITY, scores
        )


def apply_repetition_penalty(step: StepFunction, penalty: float) -> StepFunction:
    """Wraps `step`. The state gains a last element: the seen-token mask `[rows, vocabulary]`."""

    def step_with_penalty(
        last_token_ids: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        logits, new_state = step(last_token_ids, state[:-1])
        seen_token_mask = ops.logical_or(
            state[-1], ops.arange(logits.shape[1]) == last_token_ids[:, None]
        )
        penalized_logits = ops.where(logits > 0, logits / penalty, logits * penalty)
        return ops.where(seen_token_mask, penalized_logits, logits), [*new_state, seen_token_mask]

    return step_with_penalty


def _select_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Computes top-k faster by searching only the `count` groups with the highest maxima."""
    vocabulary_size = scores.shape[1]
    if vocabulary_size < 4 * count * TOP_K_GROUP_SIZE:
        return tuple(ops.top_k(scores, count))
    if vocabulary_size % TOP_K_GROUP_SIZE:
        scores = ops.pad(
            scores,
            [(0, 0), (0, -vocabulary_size % TOP_K_GROUP_SIZE)],
            constant_values=NEGATIVE_INFINITY,
        )
    groups = ops.reshape(scores, (-1, TOP_K_GROUP_SIZE))
    maxima = ops.reshape(ops.max(groups, axis=1), (-1, scores.shape[1] // TOP_K_GROUP_SIZE))
    group_indices = ops.top_k(maxima, count)[1]  # [rows, count]
    row_offsets = ops.arange(ops.shape(scores)[0])[:, None] * maxima.shape[1]
    candidates = ops.reshape(
        ops.take(groups, row_offsets + group_indices, axis=0), (-1, count * TOP_K_GROUP_SIZE)
    )
    top_scores, indices = ops.top_k(candidates, count)
    top_groups = ops.take_along_axis(group_indices, indices // TOP_K_GROUP_SIZE, axis=1)
    return top_scores, top_groups * TOP_K_GROUP_SIZE + indices % TOP_K_GROUP_SIZE


def _select_best_extensions(
    total_log_probs: Tensor, lengths: Tensor, config: GenerationConfig
) -> Tensor:
    """Returns the flat indices `[rows]` of each prompt's best (beam, candidate) pairs."""
    num_beams = config.num_beams
    pair_count = config.num_beams * total_log_probs.shape[1]
    penalties = ops.power(ops.cast(lengths, total_log_probs.dtype), config.length_penalty)
    normalized_scores = total_log_probs / penalties[:, None]
    _, best_indices = ops.top_k(ops.reshape(normalized_scores, (-1, pair_count)), num_beams)
    prompt_indices = ops.arange(ops.shape(lengths)[0]) // num_beams
    return prompt_indices * pair_count + ops.reshape(best_indices, ops.shape(lengths))


def _sample_tokens(logits: Tensor, config: GenerationConfig, uniform_samples: Tensor) -> Tensor:
    logits -= ops.max(logits, axis=1, keepdims=True)
    if config.temperature is not None:
        logits /= config.temperature
    if config.top_k is None and config.top_p is None:
        return _sample_inverse_cdf(ops.exp(logits), uniform_samples)
    vocabulary_size = logits.shape[1]
    logits, tokens = ops.top_k(
        logits,
        vocabulary_size if config.top_k is None else ops.minimum(config.top_k, vocabulary_size),
    )
    probabilities = ops.softmax(logits, axis=1)
    if config.top_p is not None:
        preceding_mass = ops.cumsum(probabilities, axis=1) - probabilities
        probabilities = ops.where(preceding_mass <= config.top_p, probabilities, 0.0)
    indices = _sample_inverse_cdf(probabilities, uniform_samples)
    return ops.take_along_axis(tokens, indices[:, None], axis=1)[:, 0]


def _sample_inverse_cdf(weights: Tensor, uniform_samples: Tensor) -> Tensor:
    """Returns the first index whose cumulative weight is `1 - uniform_samples` of the total."""
    cumulative = ops.cumsum(weights, axis=1)
    return ops.sum(
        ops.cast(cumulative < (1 - uniform_samples[:, None]) * cumulative[:, -1:], "int32"), axis=1
    )
