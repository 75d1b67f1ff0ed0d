"""Chunking and caching, to tokenize large texts quickly and long lines in bounded memory.

Splitting a text at a `boundary` does not change its tokens. So each distinct pre-token between two
boundaries is encoded only once, and its other occurrences cost a split and a lookup.
"""

import re
from collections.abc import Callable, Iterable, Iterator

BEFORE_SPACE = re.compile(r"(?<=\S)(?= )")
CHUNK_LENGTH = 2**16
MAX_CACHE_ENTRIES, MAX_CACHED_LENGTH = 2**19, 32
SAMPLE_CHARACTERS = 2**25


def split_long_line(line: str, boundary: re.Pattern[str] = BEFORE_SPACE) -> Iterator[str]:
    """Yields chunks of up to `2 * CHUNK_LENGTH` characters, split at a `boundary` if possible."""
    start = 0
    while len(line) - start > 2 * CHUNK_LENGTH:
        match = boundary.search(line, start + CHUNK_LENGTH, start + 2 * CHUNK_LENGTH)
        end = match.start() if match else start + 2 * CHUNK_LENGTH
        yield line[start:end]
        start = end
    yield line[start:]


class EncodingCache(dict[str, bytes]):
    """Caches the result of `encode` for each pre-token."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, pretoken: str) -> bytes:
        ids = self._encode(pretoken)
        if len(self) >= MAX_CACHE_ENTRIES:
            self.clear()
        if len(pretoken) <= MAX_CACHED_LENGTH:
            self[pretoken] = ids
        return ids

    def encode_all(self, pretokens: Iterable[str]) -> bytes:
        return b"".join(map(self.__getitem__, pretokens))


def sample_lines(lines: Iterable[str]) -> list[str]:
    """Returns every `2**k`-th chunk of `lines`, with `k` chosen to fit `SAMPLE_CHARACTERS`."""
    sample: list[str] = []
    size, stride = 0, 1
    for index, chunk in enumerate(chunk for line in lines for chunk in split_long_line(line)):
        if index % stride == 0:
            sample.append(chunk)
            if (size := size + len(chunk)) > SAMPLE_CHARACTERS:
                sample, stride = sample[::2], 2 * stride
                size = sum(map(len, sample))
    return sample
