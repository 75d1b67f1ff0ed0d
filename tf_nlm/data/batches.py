"""Batching and length bucketing of id sequences."""

import bisect
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import check_positive

Batch = tuple[dict[str, NDArray[Any]], Ids]
"""Inputs by name, and labels."""
BatchGenerator = Callable[[np.random.Generator | None], Sequence[Batch]]
"""Returns the batches of one epoch: shuffled by a random generator, deterministic for `None`."""


MAX_BATCH_TOKENS = 8192
SORT_BUFFER_BATCHES = 16
FREE_PADDING_TOKENS = 32
"""This much padding costs less than running another batch."""


class LazyBatches(Sequence[Batch]):
    """Keeps one shard in memory. `load_shard(i)` returns the `counts[i]` batches of shard `i`."""

    def __init__(self, counts: Sequence[int], load_shard: Callable[[int], Sequence[Batch]]) -> None:
        self._start_offsets = [0, *itertools.accumulate(counts)]
        self._load_shard = functools.lru_cache(maxsize=1)(load_shard)
        self._indices = range(self._start_offsets[-1])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            view = copy.copy(self)
            view._indices = self._indices[index]
            return view
        batch_index = self._indices[index]
        shard = bisect.bisect(self._start_offsets, batch_index) - 1
        return self._load_shard(shard)[batch_index - self._start_offsets[shard]]


def chain_shards(
    shard_count: int, create_generator: Callable[[int], BatchGenerator]
) -> BatchGenerator:
    """Returns a generator that visits the shards in random order, for text larger than memory."""
    if shard_count == 1:
        return create_generator(0)
    counts = [len(create_generator(shard)(None)) for shard in range(shard_count)]

    def generate_batches(random: np.random.Generator | None) -> LazyBatches:
        if random is None:
            return LazyBatches(counts, lambda shard: create_generator(shard)(None))
        order, seed = random.permutation(shard_count).tolist(), int(random.integers(2**63))
        return LazyBatches(
            [counts[shard] for shard in order],
            lambda index: create_generator(order[index])(np.random.default_rng([seed, index])),
        )

    return generate_batches


def batch_by_length(
    lengths: Sequence[int], max_rows: int, max_tokens: float = math.inf
) -> Iterator[list[int]]:
    """Groups indices of similar length, the longest first, to minimize padding."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    start = 0
    while start < len(order):
        count = int(min(max_rows, max(1, max_tokens / lengths[order[start]])))
        yield order[start : start + count]
        start += count


def fits_bucket(lengths: Any, max_tokens: float, xp: Any = np) -> Any:
    """Returns which of the descending `lengths` share a batch with the first: always a prefix.

    The batch has at most `max_tokens`, of which about a fifth at most is padding. `xp` is `numpy`
    or `tensorflow`, so that Python and the exports batch by one rule.
    """
    real_tokens, padding = xp.cumsum(lengths), xp.cumsum(lengths[:1] - lengths)
    has_little_padding = padding <= xp.maximum(real_tokens // 4, FREE_PADDING_TOKENS)
    return has_little_padding & (real_tokens + padding <= max_tokens)


def bucket_by_length(lengths: Sequence[int], max_rows: int, max_tokens: int) -> Iterator[list[int]]:
    """Yields the indices in each batch for inference, the longest rows first.

    >>> list(bucket_by_length([3, 500, 4], max_rows=8, max_tokens=4096))
    [[1], [2, 0]]
    """
    order = np.argsort(np.negative(lengths), kind="stable")
    sorted_lengths, start = np.sort(lengths)[::-1], 0
    while start < len(order):
        fits = fits_bucket(sorted_lengths[start : start + max_rows], max_tokens)
        end = start + max(int(fits.sum()), 1)
        yield order[start:end].tolist()
        start = end


def batch_in_order(
    lengths: Sequence[int], max_rows: int, max_tokens: float = math.inf
) -> list[list[int]]:
    """Returns consecutive indices for each batch. `max_tokens` includes the padding.

    >>> batch_in_order([3, 4, 9, 2], max_rows=3, max_tokens=10)
    [[0, 1], [2], [3]]
    """
    batches: list[list[int]] = []
    longest = 0
    for index, length in enumerate(lengths):
        longest = max(longest, length)
        if not batches or len(batches[-1]) >= min(max_rows, max_tokens // max(longest, 1)):
            batches.append([])
            longest = length
        batches[-1].append(index)
    return batches


def create_shuffled_batches(
    lengths: Sequence[int], batch_size: int, random: np.random.Generator | None
) -> list[list[int]]:
    """Returns the indices in each batch of an epoch. Without `random`, they are in input order."""
    check_positive(batch_size=batch_size)
    if random is None:
        return batch_in_order(lengths, batch_size)
    order, size = random.permutation(len(lengths)), batch_size * SORT_BUFFER_BATCHES
    batches = [
        pool[rows].tolist()
        for pool in np.split(order, range(size, len(order), size))
        for rows in batch_by_length([lengths[index] for index in pool], batch_size)
    ]
    return [batches[index] for index in random.permutation(len(batches))]


def create_token_batches(
    lengths: Sequence[int], max_rows: int, max_tokens: float, random: np.random.Generator | None
) -> list[list[int]]:
    """Applies `batch_by_length`, and shuffles the batches and the rows of equal length.

    The batch count is the same for every permutation. Without `random`, rows are in input order.
    """
    if max_rows < 1 or max_tokens < 1:
        raise ValueError(
            f"batch_size and batch_tokens must be at least 1, not {max_rows} and {max_tokens}"
        )
    if random is None:
        return batch_in_order(lengths, max_rows, max_tokens)
    order = random.permutation(len(lengths))
    batches = list(batch_by_length([lengths[index] for index in order], max_rows, max_tokens))
    return [order[batches[index]].tolist() for index in random.permutation(len(batches))]


def collate_sentences(sentences: Sequence[Sequence[int]], eos_id: int) -> tuple[Ids, Ids]:
    """Returns the sentences as padded rows that start and end with `eos_id`, and their lengths."""
    lengths = np.array(list(map(len, sentences)), np.int32)
    ids = np.full((len(sentences), lengths.max() + 2), eos_id, np.int32)
    for row, sentence in zip(ids, sentences, strict=True):
        row[1 : len(sentence) + 1] = sentence
    return ids, lengths
