"""Splits word2vec's binary format into records: a word, a space and float32 values.

The original program ends each record with a newline. gensim does not, and it writes words that
contain spaces unchanged, so the first space of a record does not always end its word.
"""

import re
from collections.abc import Iterator

import numpy as np

MAX_WORD_BYTES = 65_536
MAX_WORD_PARTS = 64
MIN_MAGNITUDE, MAX_MAGNITUDE = 2.0**-40, 2.0**16
"""The range of a plausible nonzero value. Misaligned bytes have arbitrary exponents."""

_WORD_PART = re.compile(rb"(?:[\t\n\r!-~]|[\xc2-\xf4][\x80-\xbf]{1,3}){0,256}+ ")
_TERMINATOR = re.compile(rb"\n(?![\n ])")
NON_TEXT_PATTERN = re.compile("[\x00-\x08\x0e-\x1f\ufffd]")


class BinaryRecordParser:
    def __init__(self, width: int, encoding: str) -> None:
        self.lookahead_size = 3 * MAX_WORD_BYTES + 4 * width
        self._width = width
        self._encoding = encoding
        self._has_terminators: bool | None = None

    def iterate_records(self, data: bytes, is_final: bool) -> Iterator[tuple[bytes, int]]:
        """Yields each word and the offset after its vector.

        Unless `is_final`, it skips the records in the last `lookahead_size` bytes of `data`.
        """
        start, stop = 0, len(data) - (0 if is_final else self.lookahead_size)
        vector_size = 4 * self._width
        while start < stop:
            if self._has_terminators and data.startswith(b"\n", start):
                start += 1
            separator = data.find(b" ", start, start + MAX_WORD_BYTES + 1)
            if separator < 0 or separator + 1 + vector_size > len(data):
                return
            if _WORD_PART.match(data, separator + 1):
                separator = self._select_separator(data, start, separator)
            word, start = data[start:separator], separator + 1 + vector_size
            if self._has_terminators is None:
                self._has_terminators = bool(_TERMINATOR.match(data, start))
            yield word, start

    def _select_separator(self, data: bytes, start: int, first: int) -> int:
        """Returns the first space that a plausible vector and word follow, or else `first`."""
        end = first + 1 + 4 * self._width
        is_terminated = self._has_terminators is not False and _TERMINATOR.match(data, end)
        if is_terminated and first > start and self._is_word_start(data, end):
            return first
        separators = [first]
        while len(separators) < MAX_WORD_PARTS and (
            part := _WORD_PART.match(data, separators[-1] + 1)
        ):
            separators.append(part.end() - 1)
        if not data[start:first].strip():
            separators.reverse()  # A blank first part is more likely the start of a longer word.
        return next((x for x in separators if self._is_vector_start(data, x + 1)), first)

    def _is_vector_start(self, data: bytes, offset: int) -> bool:
        end = offset + 4 * self._width
        if end > len(data) or not self._is_word_start(data, end):
            return False
        magnitudes = np.abs(np.frombuffer(data[offset:end], "<f4"))
        is_in_range = (magnitudes >= MIN_MAGNITUDE) & (magnitudes <= MAX_MAGNITUDE)
        return bool(np.all(is_in_range | (magnitudes == 0)))

    def _is_word_start(self, data: bytes, offset: int) -> bool:
        separator = data.find(b" ", offset, offset + MAX_WORD_BYTES + 1)
        if separator < 0:
            return data[offset : offset + 2] in (b"", b"\n")
        return not NON_TEXT_PATTERN.search(data[offset:separator].decode(self._encoding, "replace"))
