"""Counts word co-occurrences, with memory use independent of the corpus size.

Each word pair is mapped to a key by an invertible hash. Sorting the keys groups equal pairs, splits
them evenly into shards by their high bits, and gives the shuffled order that training needs.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.vectors.corpus import EncodedCorpus, LineNumbers

Keys = NDArray[np.integer[Any]]
Records = NDArray[Any]

MAX_PAIRS_IN_MEMORY = 2**23
WORD_BITS, DISTANCE_BITS = 29, 6
KEY_COUNT = 2 ** (2 * WORD_BITS)
HASH_MULTIPLIER = 0x278DDE6E5FD29F1  # Odd, and near KEY_COUNT / golden ratio.
INVERSE_HASH_MULTIPLIER = pow(HASH_MULTIPLIER, -1, KEY_COUNT)

PARTIAL_COUNT_DTYPE = np.dtype([("key", np.uint64), ("count", np.float32)])
COOCCURRENCE_DTYPE = np.dtype([("words", np.int32, 2), ("count", np.float32)])


def count_pairs(corpus: EncodedCorpus, window: int, directory: Path) -> list[Path]:
    """Writes shards of `COOCCURRENCE_DTYPE` records, and returns their paths.

    Two words at distance d add 1 / d to a single record, which lists the lower id first.
    """
    shard_count = int(corpus.counts.sum()) * window // MAX_PAIRS_IN_MEMORY + 1
    shards = [directory / str(index) for index in range(shard_count)]
    boundaries = np.array(
        [KEY_COUNT * index // shard_count for index in range(1, shard_count)], "u8"
    )
    for keys in _iterate_key_batches(corpus, window):
        keys.sort()
        distances = (keys & (2**DISTANCE_BITS - 1)).astype(np.float32) + 1
        partial_counts = _sum_by_key(keys >> DISTANCE_BITS, 1 / distances)
        parts = np.split(partial_counts, np.searchsorted(partial_counts["key"], boundaries))
        for shard, part in zip(shards, parts, strict=True):
            with shard.open("ab") as file:
                file.write(part.data)
    for shard in shards:
        shard.write_bytes(_merge_partial_counts(np.fromfile(shard, PARTIAL_COUNT_DTYPE)).data)
    return shards


def _iterate_key_batches(corpus: EncodedCorpus, window: int) -> Iterator[Keys]:
    pending: list[Keys] = [np.empty(0, np.uint64)]
    ids, line_numbers = np.empty(0, np.int32), np.empty(0, np.int64)
    for new_ids, new_line_numbers in corpus.iterate_chunks():
        # The previous chunk's end is prepended, for the pairs that span both chunks.
        overlap = min(window, len(ids))
        ids = np.concatenate([ids[len(ids) - overlap :], new_ids])
        line_numbers = np.concatenate(
            [line_numbers[len(line_numbers) - overlap :], new_line_numbers]
        )
        for distance in range(1, window + 1):
            start = max(overlap - distance, 0)
            pending.append(_compute_pair_keys(ids[start:], line_numbers[start:], distance))
            if sum(map(len, pending)) >= MAX_PAIRS_IN_MEMORY:
                batch, pending = np.concatenate(pending), pending[:1]
                yield batch
    yield np.concatenate(pending)


def _compute_pair_keys(ids: Ids, line_numbers: LineNumbers, distance: int) -> Keys:
    """Returns the key of each pair at `distance`, with `distance - 1` in the low bits."""
    left, right = ids[:-distance], ids[distance:]
    low, high = np.minimum(left, right), np.maximum(left, right)
    pairs = low.astype(np.uint64) << WORD_BITS | high.astype(np.uint64)
    keys: Keys = pairs * HASH_MULTIPLIER << DISTANCE_BITS | distance - 1
    return np.compress(line_numbers[:-distance] == line_numbers[distance:], keys)


def _sum_by_key(sorted_keys: Keys, counts: NDArray[np.float32]) -> Records:
    is_first = np.ones(len(sorted_keys), bool)
    is_first[1:] = sorted_keys[1:] != sorted_keys[:-1]
    start_offsets = np.flatnonzero(is_first)
    totals = np.empty(len(start_offsets), PARTIAL_COUNT_DTYPE)
    totals["key"] = sorted_keys[start_offsets]
    totals["count"] = np.add.reduceat(counts, start_offsets)
    return totals


def _merge_partial_counts(partial_counts: Records) -> Records:
    order = np.argsort(partial_counts["key"], kind="stable")  # Fast on sorted runs.
    totals = _sum_by_key(partial_counts["key"][order], partial_counts["count"][order])
    pairs = totals["key"] * INVERSE_HASH_MULTIPLIER % KEY_COUNT
    cooccurrences = np.empty(len(pairs), COOCCURRENCE_DTYPE)
    cooccurrences["words"] = np.stack([pairs >> WORD_BITS, pairs % 2**WORD_BITS], axis=1)
    cooccurrences["count"] = totals["count"]
    return cooccurrences
