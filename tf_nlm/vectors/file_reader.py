"""Reads the files of word2vec, GloVe and fastText."""

import codecs
import itertools
import os
import re
import statistics
import string
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.common.types import Floats
from tf_nlm.common.validation import check_positive
from tf_nlm.data.lines import READ_ERRORS, open_file, read_file
from tf_nlm.vectors.binary_records import NON_TEXT_PATTERN, BinaryRecordParser

NumberedLine = tuple[int, bytes]
Block = tuple[Sequence[int], Sequence[bytes], Floats]
"""The line or record numbers of consecutive words, the words, and their vectors."""

HEADER_PATTERN = re.compile(rb"\s*(\d+)\s+(\d+)\s*")
MAX_WIDTH = 65_536
MIN_TRUNCATED_WORD_BYTES = 48
WIDTH_INFERENCE_LINE_COUNT = 100
BLOCK_LINES, BLOCK_BYTES = 1024, 2**22
_FLOAT_PATTERN = re.compile(rb"[-+]?(\d*\.\d+|\d+\.?\d*[eE][-+]?\d+)([eE][-+]?\d+)?")
_UNSUPPORTED_FORMATS = {
    b"\xba\x16O/": "is a fastText model; load the .vec file that comes with it",
    b"\x80\x04\x95": "is a pickle; have gensim write it with save_word2vec_format",
    b"PK\x03\x04": "is a ZIP archive; unpack it",
    codecs.BOM_UTF16_LE: "is UTF-16; save it as UTF-8",
    codecs.BOM_UTF16_BE: "is UTF-16; save it as UTF-8",
}


class _FormatError(ValueError):
    """A format error, whose message `read_vectors` prefixes with the path."""


def read_vectors(
    path: str | os.PathLike[str], limit: int | None, encoding: str
) -> tuple[list[str], Floats]:
    path = read_file(path if path == "-" else to_local_path(path), encoding).path
    if limit is not None:
        check_positive(limit=limit)
    try:
        with open_file(path, "rb") as file:
            words, vectors = _parse_file(file, has_binary_extension(path), limit, encoding)
    except _FormatError as error:
        raise ValueError(f"{path}{error}") from None
    except READ_ERRORS as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    words = _strip_padding(words)
    first_indices = {word: index for index, word in reversed(list(enumerate(words)))}
    if len(first_indices) == len(words):
        return words, vectors
    duplicate = next(word for index, word in enumerate(words) if first_indices[word] != index)
    warnings.warn(
        f"{path} repeats {len(words) - len(first_indices)} words, such as {duplicate!r}; the first "
        "vector of each is kept",
        stacklevel=3,
    )
    indices = sorted(first_indices.values())
    return [words[index] for index in indices], vectors[indices]


def has_binary_extension(path: Path) -> bool:
    return ".bin" in [suffix.lower() for suffix in path.suffixes[-2:]]


def infer_width(lines: Sequence[bytes]) -> int:
    """Returns the most common value count per line, since a word may contain spaces."""
    return statistics.mode(len(line.split()) - 1 for line in lines[:WIDTH_INFERENCE_LINE_COUNT])


def contains_float(word: bytes) -> bool:
    """Whether a later part of `word` is a float, which would look like an extra value."""
    return any(map(_FLOAT_PATTERN.fullmatch, word.split()[1:]))


def _strip_padding(words: list[str]) -> list[str]:
    """Strips whitespace that aligns columns, unless it is all that distinguishes a word."""
    stripped = [word.strip(string.whitespace) for word in words]
    if stripped == words:
        return words
    counts = Counter(stripped)
    return [x if x and counts[x] == 1 else word for x, word in zip(stripped, words, strict=True)]


def _parse_file(
    file: IO[bytes], expects_binary: bool, limit: int | None, encoding: str
) -> tuple[list[str], Floats]:
    lines = _iterate_nonblank_lines(file)
    lookahead = list(itertools.islice(lines, 2))
    if not lookahead:
        raise _FormatError(" is empty")
    number, first_line = lookahead[0]
    if header := HEADER_PATTERN.fullmatch(first_line):
        expected_count, width = map(int, header.groups())
        lookahead = lookahead[1:]
    else:
        lookahead += itertools.islice(lines, WIDTH_INFERENCE_LINE_COUNT)
        expected_count = None
        width = infer_width([line for _, line in lookahead])
    if not 1 <= width <= MAX_WIDTH:
        raise _FormatError(
            f", line {number}: expected a word and 1 to {MAX_WIDTH} numbers, with spaces between"
        )
    if (
        header
        and lookahead
        and (prefix := _read_binary_prefix(lookahead[0], file, width, expects_binary))
    ):
        unit, blocks = "vector", _iterate_binary_blocks(prefix, file, width, limit, encoding)
    else:
        remaining_lines = itertools.islice(itertools.chain(lookahead, lines), limit)
        unit, blocks = "line", _iterate_text_blocks(remaining_lines, width)

    words: list[str] = []
    values = bytearray()  # Grows in place with the data read, regardless of the header's count.
    for numbers, encoded_words, vectors in blocks:
        are_finite = np.all(np.isfinite(vectors), axis=1).tolist()
        for number, encoded_word, is_finite in zip(numbers, encoded_words, are_finite, strict=True):
            if len(words) == expected_count:
                raise _FormatError(
                    f", {unit} {number}: the header promises only {expected_count} vectors"
                )
            if not is_finite:
                raise _FormatError(f", {unit} {number}: a number is not finite")
            if (word := _decode_word(encoded_word, encoding)) is None:
                raise _FormatError(
                    f", {unit} {number}: not {encoding.upper()} text; save the file as UTF-8 or "
                    "pass its `encoding`"
                )
            words.append(word)
        values += vectors.astype(np.float32, copy=False).tobytes()
    if expected_count is not None and len(words) < min(expected_count, limit or expected_count):
        raise _FormatError(
            f", {unit} {number}: the file ends after {len(words)} of {expected_count} vectors"
        )
    if not words:
        raise _FormatError(" holds no vectors")
    return words, np.frombuffer(values, np.float32).reshape(-1, width)


def _iterate_nonblank_lines(file: IO[bytes]) -> Iterator[NumberedLine]:
    first_line = file.readline()
    for magic, message in _UNSUPPORTED_FORMATS.items():
        if first_line.startswith(magic):
            raise _FormatError(f" {message}")
    if b"\r" in first_line.strip():
        raise _FormatError(" ends its lines with CR alone; save it with LF or CRLF")
    lines = itertools.chain([first_line.removeprefix(codecs.BOM_UTF8)], file)
    blank_lines = bytearray()
    for line_number, line in enumerate(lines, start=1):
        if line.isspace():
            blank_lines += line
        elif line:
            # gensim writes the word "\n" as a blank line, and then a line that starts with a space.
            is_continuation = blank_lines and line[:1] == b" "
            yield line_number, bytes(blank_lines) + line if is_continuation else line
            blank_lines.clear()


def _read_binary_prefix(
    line: NumberedLine, file: IO[bytes], width: int, expects_binary: bool
) -> bytes:
    """Returns the bytes read to detect the binary format, or `b""` if `line` is a text vector."""
    try:
        _parse_line(*line, width)
    except _FormatError:
        prefix = line[1] + file.read(4096)
        if expects_binary or NON_TEXT_PATTERN.search(prefix.decode(errors="replace")[:-1]):
            return prefix
        raise
    return b""


def _iterate_text_blocks(lines: Iterator[NumberedLine], width: int) -> Iterator[Block]:
    while block := list(itertools.islice(lines, BLOCK_LINES)):
        parsed = _parse_block_vectorized(block, width) or _parse_block_by_line(block, width)
        yield [number for number, _ in block], *parsed


def _parse_block_vectorized(
    block: list[NumberedLine], width: int
) -> tuple[Sequence[bytes], Floats] | None:
    """Parses `block` with NumPy, or returns None if any line is irregular."""
    try:
        numbers = [line.split(None, 1)[1] for _, line in block]
        vectors = np.loadtxt(numbers, np.float32, comments=None, ndmin=2, encoding="ascii")
    except (IndexError, ValueError):
        return None
    words = [line[: -len(text) - 1] for (_, line), text in zip(block, numbers, strict=True)]
    return (words, vectors) if vectors.shape == (len(block), width) else None


def _parse_block_by_line(block: list[NumberedLine], width: int) -> tuple[Sequence[bytes], Floats]:
    words, vectors = zip(
        *(_parse_line(*numbered_line, width) for numbered_line in block), strict=True
    )
    with np.errstate(over="ignore"):
        return words, np.array(vectors, np.float32)


def _parse_line(line_number: int, line: bytes, width: int) -> tuple[bytes, list[float]]:
    # The prefix keeps a word that is empty or whitespace as a field.
    prefix, *numbers = (b"_" + line).rsplit(None, width)
    numbers_text = line[len(prefix) - 1 :].lstrip()
    word = line[: -len(numbers_text) - 1]
    if len(numbers) < width or contains_float(word):
        value_count = len(line.split()) - 1
        raise _FormatError(
            f", line {line_number}: expected a word and {width} numbers, not {value_count}"
        )
    try:
        return word, list(map(float, numbers))
    except ValueError as error:
        invalid_value = str(error).rpartition(": b")[2][:40]
        raise _FormatError(f", line {line_number}: {invalid_value} is not a number") from None


def _iterate_binary_blocks(
    pending: bytes, file: IO[bytes], width: int, limit: int | None, encoding: str
) -> Iterator[Block]:
    parser = BinaryRecordParser(width, encoding)
    record_count = 0
    while record_count != limit:
        pending += (chunk := file.read(BLOCK_BYTES))
        records = parser.iterate_records(pending, is_final=not chunk)
        words: list[bytes] = []
        values, end = [], 0
        for word, end in itertools.islice(records, limit and limit - record_count):
            words.append(word)
            values.append(pending[end - 4 * width : end])
        if not words and not chunk and not pending.strip():
            return
        if not words and (not chunk or len(pending) > parser.lookahead_size):
            raise _FormatError(f", vector {record_count + 1}: it is cut short or corrupt")
        vectors = np.frombuffer(b"".join(values), "<f4").reshape(-1, width)
        yield range(record_count + 1, record_count + 1 + len(words)), words, vectors
        record_count += len(words)
        pending = pending[end:]


def _decode_word(word: bytes, encoding: str) -> str | None:
    try:
        return word.decode(encoding)
    except UnicodeDecodeError as error:
        # The original word2vec truncates a long word by bytes, possibly inside a character. A short
        # word with an incomplete last character is more likely in another encoding.
        is_truncated = (
            error.reason == "unexpected end of data" and len(word) >= MIN_TRUNCATED_WORD_BYTES
        )
        return word[: error.start].decode(encoding) if is_truncated else None
