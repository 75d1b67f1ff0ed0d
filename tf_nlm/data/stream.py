"""Token streams. These functions read one block at a time, so the ids may be on disk."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.data.spool import Spool

ID_BYTES = 4
BLOCK_SIZE = 2**18
SHARD_CHUNK_SIZE = 2**14


class TokenStream(Protocol):
    """An array of ids, or `SpooledIds`. `stream[:]` is an array either way."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice, /) -> Ids: ...


class SpooledIds:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._spool, buffer = Spool(), bytearray()
        for chunk in chunks:
            buffer += chunk
            if len(buffer) >= BLOCK_SIZE:
                self._spool.append(bytes(buffer))
                buffer.clear()
        self._spool.append(bytes(buffer))

    def __len__(self) -> int:
        return self._spool.size // ID_BYTES

    def __getitem__(self, index: slice) -> Ids:
        start, stop, _ = index.indices(len(self))
        return np.frombuffer(self._spool.read(start * ID_BYTES, stop * ID_BYTES), np.int32).copy()


def iterate_blocks(stream: TokenStream) -> Iterator[Ids]:
    return (stream[start : start + BLOCK_SIZE] for start in range(0, len(stream), BLOCK_SIZE))


def count_ids(stream: TokenStream, vocabulary_size: int) -> NDArray[np.int64]:
    """Returns the number of occurrences of each id."""
    counts = np.zeros(vocabulary_size, np.int64)
    for block in iterate_blocks(stream):
        np.add.at(counts, block, 1)
    return counts


def read_shard(stream: TokenStream, shard_index: int, shard_count: int) -> Ids:
    """Returns one of `shard_count` shards, which are interleaved in chunks across the stream."""
    starts = range(shard_index * SHARD_CHUNK_SIZE, len(stream), shard_count * SHARD_CHUNK_SIZE)
    return np.concatenate([stream[start : start + SHARD_CHUNK_SIZE] for start in starts])


def slice_with_bos(start_id: int, stream: TokenStream, start: int, stop: int) -> Ids:
    """Returns a slice of the stream with `start_id` prepended to the stream."""
    return stream[start - 1 : stop - 1] if start else np.insert(stream[: stop - 1], 0, start_id)
