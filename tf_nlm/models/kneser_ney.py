"""Estimates an n-gram model from a token stream, one order at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
"""Discounts for counts of 1, 2 and 3+, used when too few n-grams are rare to estimate them."""


class NGramTable(NamedTuple):
    """The n-grams of one order. The unigram table has a row for every word."""

    keys: NDArray[np.int64]
    """Sorted `context_row * vocabulary_size + word_id`. The row is in the next lower order."""
    log_probs: NDArray[np.float32]
    log_backoffs: NDArray[np.float32]
    """Added to the log probability of a word that never followed this n-gram."""


class _Counts(NamedTuple):
    keys: NDArray[np.int64]
    counts: NDArray[np.int32]
    suffixes: NDArray[np.int32]  # The lower-order row of the n-gram without its first word.


def estimate_tables(
    stream: Ids, end_id: int, vocabulary_size: int, order: int, smooth: bool
) -> list[NGramTable]:
    """Estimates by interpolated modified Kneser-Ney (Chen and Goodman 1998) if `smooth` is set,
    otherwise by maximum likelihood.
    """
    levels = list(_count_ngrams(stream, end_id, vocabulary_size, order))
    tables: list[NGramTable] = []
    lower_probs = np.array([1 / vocabulary_size], np.float32)  # Order 0 is uniform.
    while levels:
        keys, counts, suffixes = levels.pop(0)
        if smooth and levels:
            # A lower order matters only where the higher one has no entry, so it uses continuation
            # counts: the number of distinct preceding words. A sentence start has no predecessor.
            predecessors = np.bincount(levels[0].suffixes, minlength=len(keys))
            counts = np.where(predecessors > 0, predecessors, counts)
        discounts = _estimate_discounts(counts) if smooth else np.zeros(4)
        discounted = discounts[np.minimum(counts, 3)]
        contexts = keys // vocabulary_size
        totals = np.bincount(contexts, counts, len(lower_probs))
        backoffs = np.ones(len(lower_probs))
        discount_totals = np.bincount(contexts, discounted, len(lower_probs))
        np.divide(discount_totals, totals, out=backoffs, where=totals > 0)
        del discount_totals
        probs = (counts - discounted) / totals[contexts]
        probs += backoffs[contexts] * lower_probs[suffixes]
        lower_probs = probs.astype(np.float32)
        with np.errstate(divide="ignore"):  # Maximum likelihood gives unseen n-grams probability 0.
            if tables:
                tables[-1].log_backoffs[:] = np.log(backoffs)
            tables.append(NGramTable(keys, np.log(lower_probs), np.zeros(len(keys), np.float32)))
    return tables


def _count_ngrams(stream: Ids, end_id: int, vocabulary_size: int, order: int) -> Iterator[_Counts]:
    """Yields the counts of each order. No n-gram crosses `end_id`, which also marks the start."""
    counts = np.bincount(stream, minlength=vocabulary_size).astype(np.int32)
    yield _Counts(np.arange(vocabulary_size), counts, np.zeros(vocabulary_size, np.int32))
    ids = np.insert(stream, 0, end_id)
    rows = ids.copy()  # At each position, the row of the n-gram that ends there.
    positions = np.arange(1, len(ids), dtype=np.int32)  # Where the n-grams of this order end.
    for _ in range(1, order):
        keys = rows[positions - 1].astype(np.int64) * vocabulary_size + ids[positions]
        sort_indices = keys.argsort()
        keys, sorted_positions = keys[sort_indices], positions[sort_indices]
        del sort_indices
        is_new = np.diff(keys, prepend=-1) > 0
        (start_offsets,) = is_new.nonzero()
        counts = np.diff(start_offsets, append=len(keys)).astype(np.int32)
        yield _Counts(keys[start_offsets], counts, rows[sorted_positions[start_offsets]])
        rows[sorted_positions] = np.cumsum(is_new, dtype=np.int32) - 1
        positions = positions[ids[positions] != end_id] + 1


def _estimate_discounts(counts: NDArray[Any]) -> NDArray[np.float64]:
    """Returns the discounts for counts of 0, 1, 2 and 3+."""
    k = np.arange(1, 4)
    count_of_counts = np.bincount(np.minimum(counts, 5), minlength=6)
    if count_of_counts[k].all():
        base = count_of_counts[1] / (count_of_counts[1] + 2 * count_of_counts[2])
        discounts = k - (k + 1) * base * count_of_counts[k + 1] / count_of_counts[k]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, *FALLBACK_DISCOUNTS])
