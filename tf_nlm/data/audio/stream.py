"""The result and the error of the container parsers."""

import mmap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

COPY_BLOCK_SIZE = 2**20


class AudioStream(NamedTuple):
    """The content of a file that libsndfile reads correctly, and the arguments to open it with."""

    blocks: Iterable[bytes]
    options: dict[str, Any]


class AudioFileError(ValueError):
    """The message continues a sentence that starts with the file's path."""

    @classmethod
    def from_sizes(cls, actual_size: int, declared_size: int) -> Self:
        return cls(f"is truncated: it has {actual_size} of its {declared_size} bytes of audio")


def iterate_blocks(data: mmap.mmap, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, COPY_BLOCK_SIZE):
        yield data[offset : min(offset + COPY_BLOCK_SIZE, end)]
