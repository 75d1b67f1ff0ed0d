"""The merge loop of byte-pair encoding, in core ops.

The reference algorithm merges the pair of lowest rank, one at a time. To do that for each rank in
turn would take thousands of iterations on one long word. So each iteration also merges every pair
whose tokens no merge of lower rank can reach first. Such a merge would join the pair's first token
to a token on its left, made of at most as many tokens as it has bytes, and so needs a pair of lower
rank within that distance. The same holds on the right.
"""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.base import create_lookup_table
from tf_nlm.serving.tokenizers.code_points import get_segment_ids, shift_right
from tf_nlm.text.byte_pair_tokenizer import BytePairTokenizer


class MergeTable(tf.Module):
    def __init__(self, tokenizer: BytePairTokenizer) -> None:
        super().__init__()
        self._vocabulary_size = tokenizer.vocabulary_size
        self._no_merge = len(tokenizer.merges)
        pairs = [merge.split(" ") for merge in tokenizer.merges]
        keys = [
            tokenizer.convert_token_to_id(a) * self._vocabulary_size
            + tokenizer.convert_token_to_id(b)
            for a, b in pairs
        ]
        ranks = {key: rank for rank, key in enumerate([*keys, -1])}  # A table cannot be empty.
        self.ranks = create_lookup_table(ranks, tf.int64, default=self._no_merge)
        self.merged_ids = tf.constant(
            [*(tokenizer.convert_token_to_id(a + b) for a, b in pairs), -1]
        )
        left_levels, right_levels, is_ordered = zip(*_describe_merges(pairs), strict=True)
        self._level_count = max(*left_levels, *right_levels) + 1
        self.left_levels = tf.constant(left_levels, tf.uint8)
        self.right_levels = tf.constant(right_levels, tf.uint8)
        self.is_ordered = tf.constant(is_ordered)

    def merge(self, ids: Any, piece_ids: Any) -> tuple[Any, Any]:
        """Applies all merges within each piece, and returns both vectors, shortened."""
        ids, piece_ids, _ = tf.while_loop(
            lambda _ids, _piece_ids, ranks: tf.reduce_any(ranks < self._no_merge),
            self._merge_pairs,
            (ids, piece_ids, self._get_ranks(ids, piece_ids)),
            shape_invariants=(tf.TensorShape([None]),) * 3,
        )
        return ids, piece_ids

    def _get_ranks(self, ids: Any, piece_ids: Any) -> Any:
        """Returns the rank of the pair that ends at each index."""
        left_ids = tf.cast(shift_right(ids, 0), tf.int64)
        keys = left_ids * self._vocabulary_size + tf.cast(ids, tf.int64)
        ranks = tf.ensure_shape(self.ranks.lookup(keys), [None])
        return tf.where(piece_ids == shift_right(piece_ids, -1), ranks, self._no_merge)

    def _merge_pairs(self, ids: Any, piece_ids: Any, ranks: Any) -> tuple[Any, Any, Any]:
        indices = tf.range(tf.size(ids))
        # In a run such as "aaaa" the pairs overlap, and every other one from its start counts.
        starts_run = ranks != shift_right(ranks, -1)
        run_starts = tf.gather(indices[starts_run], get_segment_ids(starts_run))
        is_lowest = ranks == tf.gather(tf.math.segment_min(ranks, piece_ids), piece_ids)
        is_second = is_lowest | self._find_unreachable_pairs(ranks, run_starts)
        is_second &= (ranks < self._no_merge) & ((indices - run_starts) % 2 == 0)
        is_kept = ~tf.roll(is_second, -1, 0)
        ids = tf.where(is_second, tf.gather(self.merged_ids, ranks), ids)[is_kept]
        piece_ids = piece_ids[is_kept]
        return ids, piece_ids, self._get_ranks(ids, piece_ids)

    def _find_unreachable_pairs(self, ranks: Any, run_starts: Any) -> Any:
        # A sparse table: level k > 0 holds the minimum of the 2 ** (k - 1) ranks from each index.
        # Windows that wrap around, or that cross into another piece, only delay a merge.
        levels = [tf.fill(tf.shape(ranks), self._no_merge), ranks]
        for level in range(2, self._level_count):
            levels.append(tf.minimum(levels[-1], tf.roll(levels[-1], -(2 ** (level - 2)), 0)))
        minima = tf.concat(levels, 0)
        size = tf.size(ranks)
        left = tf.cast(tf.gather(self.left_levels, ranks), tf.int32)
        right = tf.cast(tf.gather(self.right_levels, ranks), tf.int32)
        left_widths = tf.bitwise.left_shift(1, left) // 2
        left_minima = tf.gather(minima, left * size + (run_starts - left_widths) % size)
        right_minima = tf.gather(minima, right * size + tf.roll(tf.range(size), -1, 0))
        return (ranks <= tf.minimum(left_minima, right_minima)) & tf.gather(self.is_ordered, ranks)


def _describe_merges(pairs: list[list[str]]) -> list[tuple[int, int, bool]]:
    """Returns `(left_level, right_level, is_ordered)` for each rank, and then for no merge.

    `is_ordered` is whether all merges that use the resulting token have a higher rank.
    """
    max_left_lengths: dict[str, int] = {}
    max_right_lengths: dict[str, int] = {}
    descriptions = []
    for first, second in pairs:
        merged = first + second
        is_ordered = merged not in max_left_lengths and merged not in max_right_lengths
        # Updated first: in a run of one token, the same merge further left takes precedence.
        max_left_lengths[second] = max(max_left_lengths.get(second, 0), len(first))
        left, right = max_left_lengths.get(first, 0), max_right_lengths.get(second, 0)
        max_right_lengths[first] = max(max_right_lengths.get(first, 0), len(second))
        descriptions.append((_get_level(left), _get_level(right), is_ordered))
    return [*descriptions, (0, 0, False)]


def _get_level(width: int) -> int:
    """Returns the first level of the sparse table whose windows span `width` ranks."""
    return (width - 1).bit_length() + 1 if width else 0
