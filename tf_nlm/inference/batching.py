"""Runs inference in batches of similar length, and restores the input order."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from tf_nlm.data.batches import bucket_by_length

Item = TypeVar("Item")
Result = TypeVar("Result")


class BatchLimits(NamedTuple):
    """`max_tokens` includes padding. An item that is longer gets a batch of its own."""

    max_size: int
    max_tokens: int


def map_batches(
    function: Callable[[list[Item]], Iterable[Result]],
    items: Sequence[Item],
    lengths: Sequence[int],
    limits: BatchLimits,
    thread_count: int = 1,
) -> list[Result]:
    """Returns the result of `function` for each item, in input order.

    Args:
        function: Maps a batch, whose longest item is first, to one result for each item.
        items: The inputs.
        lengths: The number of tokens in each item.
        limits: The size of a batch.
        thread_count: The number of batches that run concurrently.

    >>> map_batches(lambda batch: [len(batch)] * len(batch), "abc", [3, 90, 4], BatchLimits(8, 99))
    [2, 1, 2]
    """

    def run_batch(indices: list[int]) -> list[tuple[int, Result]]:
        return list(zip(indices, function([items[index] for index in indices]), strict=True))

    batches = list(bucket_by_length(lengths, *limits))
    if thread_count > 1 and len(batches) > 1:
        with ThreadPoolExecutor(thread_count) as pool:
            batch_results = list(pool.map(run_batch, batches))
    else:
        batch_results = list(map(run_batch, batches))
    results = {index: result for batch in batch_results for index, result in batch}
    return [results[index] for index in range(len(items))]
