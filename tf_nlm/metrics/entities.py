"""Converts word tags to entities, and computes entity-level F1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tf_nlm.data.examples import END_PREFIXES, START_PREFIXES, split_tags
from tf_nlm.ops.function_cache import FunctionCache
from tf_nlm.ops.tensors import Tensor

INVALID_TRANSITION_SCORE = -1e9


class EntityBoundaries(NamedTuple):
    """Per word: its index in `TagScheme.labels`, and whether an entity begins or ends there."""

    label: Tensor
    begins: Tensor
    ends: Tensor


class TagScheme:
    """Parses IO, IOB1, IOB2, BIOES, BILOU or BMES tags, or one plain label per word.

    The position may be a prefix (`B-PER`), a suffix (`PER-B`) or the whole tag (`B`). With
    `strict`, an entity whose label has a `B` tag must begin with that tag.
    """

    def __init__(self, tags: Sequence[str], strict: bool = False) -> None:
        parts = split_tags(tags)
        self.parts = [parts[tag] for tag in tags]
        self.labels = ["", *sorted({label for _, label in self.parts} - {""})]
        # The last row is for padding.
        self._table = np.array(
            [
                (self.labels.index(label), prefix in START_PREFIXES, prefix in END_PREFIXES)
                for prefix, label in (*self.parts, ("", ""))
            ],
            np.int32,
        )

        self._is_continuation = np.array(
            [
                strict and prefix not in START_PREFIXES and ("B", x) in self.parts
                for prefix, x in self.parts
            ]
        )
        can_continue = [
            [a == b and prefix not in END_PREFIXES for _, b in self.parts]
            for prefix, a in self.parts
        ]
        self._function_cache = FunctionCache()
        self._transition_scores = np.where(
            self._is_continuation & ~np.array(can_continue), INVALID_TRANSITION_SCORE, 0
        ).astype(np.float32)

    def decode(self, logits: Tensor, is_word: Tensor) -> Tensor:
        """Returns the best valid tag sequence for `logits [batch, words, tags]`, by Viterbi.

        Without the constraints, a small tagger often fragments entities. Padding gets -1.
        """
        if not self._is_continuation.any():
            return ops.where(is_word, ops.argmax(logits, axis=-1), -1)
        start_scores = np.where(self._is_continuation, INVALID_TRANSITION_SCORE, 0).astype(
            np.float32
        )
        steps = ops.transpose(ops.where(is_word[..., None], logits, start_scores), (1, 0, 2))
        zeros = ops.zeros_like(steps[0])

        def forward_step(incoming: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
            best = incoming + scores  # The best score of a path that ends in each tag.
            best = best - ops.max(best, axis=1, keepdims=True)
            return ops.max(best[:, :, None] + self._transition_scores, axis=1), best

        def backward_step(outgoing: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
            total = best + outgoing
            transitions = ops.take(self._transition_scores.T, ops.argmax(total, axis=1), axis=0)
            return ops.reshape(transitions, ops.shape(outgoing)), total

        _, forward_scores = ops.scan(forward_step, zeros + start_scores, steps)
        _, totals = ops.scan(backward_step, zeros, forward_scores, reverse=True)
        return ops.where(is_word, ops.transpose(ops.argmax(totals, axis=-1)), -1)

    def find_boundaries(self, tags: Tensor) -> EntityBoundaries:
        """Returns boundaries for tag indices `[batch, words]`, which are negative on padding."""
        rows = ops.take(self._table, ops.where(tags < 0, len(self.parts), tags), axis=0)
        label, is_start, is_end = ops.unstack(rows, 3, axis=-1)
        is_boundary = ops.logical_or(
            label[:, 1:] != label[:, :-1], is_start[:, 1:] + is_end[:, :-1] > 0
        )
        edge = ops.ones_like(label[:, :1], "bool")
        is_inside = label > 0
        begins = ops.logical_and(is_inside, ops.concatenate([edge, is_boundary], axis=1))
        ends = ops.logical_and(is_inside, ops.concatenate([is_boundary, edge], axis=1))
        return EntityBoundaries(label, begins, ends)

    def find_spans(self, sentences: Sequence[Sequence[int]]) -> list[list[tuple[str, int, int]]]:
        """Returns each sentence's entities as (label, first word index, last word index)."""
        flat_tags = np.array([[tag for tags in sentences for tag in (*tags, -1)] or [-1]], np.int32)
        find_boundaries = self._function_cache.get_function(
            "bounds", self.find_boundaries, [((1, None), "int32")]
        )
        label, begins, ends = (ops.convert_to_numpy(x)[0] for x in find_boundaries(flat_tags))
        offsets = np.cumsum([0, *(len(tags) + 1 for tags in sentences)])
        spans: list[list[tuple[str, int, int]]] = [[] for _ in sentences]
        for first, last in zip(np.flatnonzero(begins), np.flatnonzero(ends), strict=True):
            row = int(np.searchsorted(offsets, first, "right")) - 1
            spans[row].append(
                (self.labels[label[first]], first - offsets[row], last - offsets[row])
            )
        return spans

    def encode_entity(self, label: str, word_count: int) -> list[int]:
        """Returns the tag indices for an entity of `word_count` words. An empty `label` is `O`."""
        prefix_priorities = (
            ["SUBI"] if word_count == 1 else ["BI", *["IB"] * (word_count - 2), "ELIB"]
        )
        tags = []
        for prefixes in prefix_priorities:
            candidates = [
                (prefix, label) for prefix in (*prefixes, "") if (prefix, label) in self.parts
            ]
            if not candidates:
                raise ValueError(f"the tagger has no tag for {label or 'O'!r}")
            tags.append(self.parts.index(candidates[0]))
        return tags


@keras.saving.register_keras_serializable("tf_nlm")
class EntityF1(keras.Metric):
    """Entity-level F1 as in CoNLL: a match needs the same label and the same boundaries.

    Args:
        tags: The tag names, in index order.
        strict: Whether an entity whose label has a `B` tag must begin with that tag.
        name: The metric's name.
    """

    def __init__(
        self, tags: Sequence[str], strict: bool = False, name: str = "f1", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.tags = tuple(tags)
        self.strict = strict
        self._tag_scheme = TagScheme(tags, strict)
        self.counts = self.add_variable((2,), "zeros", name="counts")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        y_true = ops.cast(y_true, "int32")
        expected = self._tag_scheme.find_boundaries(y_true)
        predicted = self._tag_scheme.find_boundaries(self._tag_scheme.decode(y_pred, y_true >= 0))
        differs = ops.any(
            ops.stack([a != b for a, b in zip(expected, predicted, strict=True)]), axis=0
        )
        errors, begins = (
            ops.reshape(ops.cast(x, "int32"), [-1])
            for x in (ops.logical_and(differs, expected.label > 0), expected.begins)
        )
        entity_ids = ops.cumsum(begins)
        entity_errors = ops.take(
            ops.segment_sum(errors, entity_ids, ops.size(begins) + 1), entity_ids
        )
        correct_count = ops.sum(ops.where(entity_errors == 0, begins, 0))
        total_count = ops.sum(begins) + ops.sum(ops.cast(predicted.begins, "int32"))
        self.counts.assign_add(ops.cast(ops.stack([2 * correct_count, total_count]), self.dtype))

    def result(self) -> Tensor:
        return ops.divide_no_nan(self.counts[0], self.counts[1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "tags": list(self.tags), "strict": self.strict}
