"""Reads text files."""

import bz2
import codecs
import functools
import glob
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings

from tf_nlm.data.spool import SpooledLines

READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error)
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_LINE_LENGTH = 2**28
"""In characters. A few megabytes of gzip can hold a line that exhausts memory."""
CHUNK_SIZE = 2**16
STANDARD_INPUT = Path("/dev/stdin")

# No text contains NUL, so one search finds undecodable bytes and binary files, with their line.
_REPLACE_WITH_NUL = "tf_nlm.replace_with_nul"
codecs.register_error(_REPLACE_WITH_NUL, lambda error: ("\0", error.end))

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def open_file(path: Path, mode: str, **options: Any) -> Any:
    """Calls `open`, with the decompression that the suffix of `path` selects."""
    if path == STANDARD_INPUT and path.is_socket():  # A socket cannot be opened by its path.
        return open(0, mode, closefd=False, **options)
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, **options)


def has_extension(path: str | os.PathLike[str], *extensions: str) -> bool:
    """Returns whether `path` has one of `extensions`, ignoring case and a compression suffix.

    >>> has_extension("a.CSV.gz", "tsv", "csv")
    True
    """
    suffixes = (
        f".{extension}{compression}" for extension in extensions for compression in ("", *_OPENERS)
    )
    return os.fspath(path).lower().endswith(tuple(suffixes))


@dataclass(frozen=True)
class Lines:
    """The lines of a file, without their endings, read again on each iteration.

    Attributes:
        path: The path of the file.
        encoding: The text encoding, unless the file has a byte-order mark.
    """

    path: Path
    encoding: str
    counts_blank_lines: bool = False
    """Whether a blank line's end is a token, as in the published results of some datasets."""

    @property
    def files(self) -> Sequence["Lines"]:
        """One `Lines` for each underlying file."""
        return (self,)

    def __iter__(self) -> Iterator[str]:
        has_text = False
        for file in self.files:
            for lines in _split_chunks(file._read_chunks()):
                has_text = has_text or any(map(str.strip, lines))
                yield from lines
        if not has_text:
            raise ValueError(f"{self.path} is empty")

    def read_text(self) -> str:
        """Returns the whole text of the file at `path`, with its line endings.

        Raises:
            ValueError: If the file is empty or cannot be decoded.
        """
        text = "".join(self._read_chunks())
        if not text or text.isspace():
            raise ValueError(f"{self.path} is empty")
        return text

    def read_records(self) -> list[str]:
        """Returns the lines as `split_records` counts them, for results that align with them.

        Raises:
            ValueError: If all lines are blank, or a file cannot be decoded.
        """
        lines = [
            line for file in self.files for line in split_records("".join(file._read_chunks()))
        ]
        if not any(map(str.strip, lines)):
            raise ValueError(f"{self.path} is empty")
        return lines

    def _read_chunks(self) -> Iterable[str]:
        return self._decode_chunks() if self.path.is_file() else self._spooled_chunks

    @functools.cached_property
    def _spooled_chunks(self) -> SpooledLines:
        return SpooledLines(self._decode_chunks())

    def _decode_chunks(self) -> Iterator[str]:
        line_number, line_length = 1, 0
        with open_file(self.path, "rb") as file:
            try:
                for chunk in _decode_bytes(iter(lambda: file.read(CHUNK_SIZE), b""), self.encoding):
                    text, nul, _ = chunk.partition("\0")
                    newline = "\n" if "\n" in text else "\r"
                    first_end = text.find(newline)
                    line_length += len(text) if first_end < 0 else first_end
                    if line_length > MAX_LINE_LENGTH:
                        raise ValueError(
                            f"{self.path}, line {line_number}: longer than the limit of "
                            f"{MAX_LINE_LENGTH:,} characters"
                        )
                    if first_end >= 0:
                        line_number += text.count(newline)
                        line_length = len(text) - text.rfind(newline) - 1
                    if nul:
                        raise ValueError(
                            f"{self.path}, line {line_number}: not {self.encoding.upper()} text, "
                            "since it has an invalid byte or a NUL; save the file as UTF-8 or name "
                            "its encoding (--encoding)"
                        )
                    yield chunk
            except READ_ERRORS as error:
                raise ValueError(f"{self.path} cannot be read: {error}") from error


def _decode_bytes(chunks: Iterable[bytes], encoding: str) -> Iterable[str]:
    """A byte-order mark takes precedence over `encoding`."""
    codec = codecs.lookup(encoding)
    if codec.name.startswith("utf-32"):  # Not a web encoding, and its mark starts with UTF-16's.
        return codecs.iterdecode(chunks, encoding, _REPLACE_WITH_NUL)
    default = webencodings.Encoding(codec.name, codec)
    decoded: Iterable[str] = webencodings.iter_decode(chunks, default, _REPLACE_WITH_NUL)[0]
    return decoded


def _split_chunks(chunks: Iterable[str]) -> Iterator[list[str]]:
    """Yields the lines that each chunk completes. LF, CRLF and CR all end a line."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    pending: list[str] = []
    for chunk in chunks:
        *lines, remainder = newlines.decode(chunk).split("\n")
        if lines:
            lines[0], pending = "".join([*pending, lines[0]]), []
            yield lines
        pending.append(remainder)
    last_line = "".join(pending)
    pending.clear()
    if last_line or newlines.decode("", final=True):
        yield [last_line]


def split_lines(text: str) -> list[str]:
    r"""Splits at LF, CRLF and CR.

    >>> split_lines("a\rb\r\n\nc\r")
    ['a', 'b', '', 'c']
    """
    return [line for lines in _split_chunks([text]) for line in lines]


def split_records(text: str) -> list[str]:
    r"""Splits as `wc -l` counts. A lone CR ends a line only in a text that has no LF.

    >>> split_records("a\rb\r\nc\n"), split_records("a\rb\r")
    (['a\rb', 'c'], ['a', 'b'])
    """
    if "\n" not in text:
        return split_lines(text)
    return [line.rstrip("\r") for line in text.removesuffix("\n").split("\n")]


@dataclass(frozen=True)
class JoinedLines(Lines):
    """The concatenated lines of several files. `path` is that of the first file."""

    parts: tuple[Lines, ...] = ()

    @property
    def files(self) -> Sequence[Lines]:
        return self.parts


def read_lines(path: Paths, encoding: str = "utf-8") -> Lines:
    """Opens text files for lazy, repeatable iteration; `.gz`, `.bz2` and `.xz` are decompressed.

    Args:
        path: A file path, `"-"` for standard input, a glob pattern such as `"text/**/*.gz"`, whose
            files are read in the order of their names, or a list of any of these.
        encoding: The text encoding. A UTF-8 or UTF-16 byte-order mark takes precedence.

    Returns:
        The lines, without their endings. Iteration raises a `ValueError` with the path if a file
        is empty, is not in its encoding, or has a line of more than 2^28 characters.

    Raises:
        FileNotFoundError: If a file does not exist.
        IsADirectoryError: If a path is a directory.
        ValueError: If `path` is an empty list, or `encoding` is unknown.
    """
    patterns = [path] if isinstance(path, str | os.PathLike) else list(path)
    files = tuple(
        read_file(match, encoding) for pattern in patterns for match in _expand_pattern(pattern)
    )
    if not files:
        raise ValueError("the list of files is empty")
    return files[0] if len(files) == 1 else JoinedLines(files[0].path, encoding, parts=files)


def read_file(path: str | os.PathLike[str], encoding: str = "utf-8") -> Lines:
    """Like `read_lines`, for exactly one file and without glob expansion."""
    path = STANDARD_INPUT if path == "-" else Path(path).expanduser()
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown text encoding {encoding!r}") from None
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a directory, not a text file; to read its files, pass {path}/*"
        )
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    return Lines(path, encoding)


def _expand_pattern(name: str | os.PathLike[str]) -> Sequence[str | os.PathLike[str]]:
    """The name of an existing file is not a glob pattern, whichever characters it contains."""
    path = Path(name).expanduser()
    matches = [] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    return sorted(match for match in matches if not Path(match).is_dir()) or [name]
