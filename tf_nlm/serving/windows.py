"""The graph implementation of `tf_nlm.preprocessing.packing.Packer`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_nlm.preprocessing.packing import Packer
from tf_nlm.preprocessing.window_layout import WindowLayout
from tf_nlm.serving.bucketing import map_length_buckets, pad_rows


class Windows:
    """The windows of a batch of texts or pairs. They are padded one bucket at a time.

    Args:
        packer: Provides the special tokens, the window length and `truncation`.
        first: The ragged ids of each text.
        second: The ragged ids of each pair's second text.

    Attributes:
        text_indices: The text index of each window. Every text has at least one window.
        span: The token ranges of the first text that each window contains and owns.
        position_offsets: A token's position in each window minus its index in the first text.
        truncated_lengths: The token count of each first text after truncation.
        lengths: The length of each window.
    """

    def __init__(self, packer: Packer, first: Any, second: Any = None) -> None:
        first_lengths = first.row_lengths()
        capacity = packer.get_capacity(second is not None)
        second_lengths = tf.zeros_like(first_lengths) if second is None else second.row_lengths()
        layout = WindowLayout.create(first_lengths, second_lengths, capacity, packer.truncation, tf)
        window_indices = tf.ragged.range(layout.window_count)
        self.text_indices = window_indices.value_rowids()
        self._text_count = first.nrows()
        self.truncated_lengths = layout.first_length
        layout = WindowLayout(*tf.unstack(tf.gather(tf.stack(layout), self.text_indices, axis=1)))
        self.span, second_span = layout.locate(window_indices.values, tf)
        self.position_offsets = len(packer.prefix) - self.span.start
        owned_counts = sum(span.owned_end - span.owned_start for span in (self.span, second_span))
        self._weights = tf.cast(tf.maximum(owned_counts, 1), tf.float32)

        # A window is a series of slices of one array, which holds the special tokens and all texts.
        arrays: list[Any] = []
        starts: list[Any] = []
        sizes: list[Any] = []

        def append_slice(values: Any, start: Any, size: Any) -> None:
            offset = sum(tf.shape(array, tf.int64)[0] for array in arrays)
            zeros = tf.zeros_like(self.text_indices)
            starts.append(zeros + start + offset)
            sizes.append(zeros + size)
            arrays.append(values)

        def append_text(ids: Any, span: Any) -> None:
            start = tf.gather(ids.row_starts(), self.text_indices) + span.start
            append_slice(ids.values, start, span.end - span.start)

        append_slice(packer.prefix, 0, len(packer.prefix))
        append_text(first, self.span)
        self._second_positions = None
        if second is not None:
            append_slice(packer.separator, 0, len(packer.separator))
            self._second_positions = sum(sizes)
            append_text(second, second_span)
        append_slice(packer.suffix, 0, len(packer.suffix))
        if not len(packer.prefix) + len(packer.suffix):  # An empty row is one end token.
            end_token = np.array([packer.tokenizer.eos_id], np.int32)
            append_slice(end_token, 0, tf.cast(sum(sizes) == 0, tf.int64))
        self._ids = tf.ensure_shape(tf.concat(arrays, 0), [None, *packer.prefix.shape[1:]])
        self._starts, self._sizes = tf.stack(starts, 1), tf.stack(sizes, 1)
        self.lengths = sum(sizes)

    def collate(self, indices: Any) -> dict[str, Any]:
        """Returns the windows at `indices` as the inputs of a model."""
        starts, sizes = (
            tf.reshape(tf.gather(x, indices), [-1]) for x in (self._starts, self._sizes)
        )
        lengths = tf.gather(self.lengths, indices)
        ids = tf.gather(self._ids, tf.ragged.range(starts, starts + sizes).values)
        ids, padding_mask = pad_rows(ids, tf.cumsum(lengths, exclusive=True), lengths)
        segments = tf.zeros_like(padding_mask, tf.int32)
        if self._second_positions is not None:
            positions = tf.range(tf.shape(ids, tf.int64)[1])
            is_second = positions >= tf.gather(self._second_positions, indices)[:, None]
            segments = tf.cast(is_second & padding_mask, tf.int32)
        return {"ids": ids, "padding_mask": padding_mask, "segments": segments}

    def average(self, method: Callable[[dict[str, Any]], Any]) -> Any:
        """Returns the mean of `method`'s vectors over each text's windows, weighted by tokens."""
        vectors = map_length_buckets(lambda indices: method(self.collate(indices)), self.lengths)

        def sum_by_text(values: Any) -> Any:
            return tf.math.unsorted_segment_sum(values, self.text_indices, self._text_count)

        weights = self._weights / tf.gather(sum_by_text(self._weights), self.text_indices)
        return sum_by_text(vectors * weights[:, None])
