"""Writes the files of word2vec, GloVe and fastText."""

import os
import re
from collections.abc import Iterator, Sequence

from tf_nlm.common.atomic_files import commit_file, create_staging_path, to_local_path
from tf_nlm.common.types import Floats
from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.data.lines import open_file
from tf_nlm.vectors import file_reader
from tf_nlm.vectors.binary_records import MAX_WORD_BYTES

FORMATS = ("text", "binary", "glove")
_WORD = re.compile(rb"\S+")
_SPACED_WORD = re.compile(rb"\S+( \S+)*")


def write_vectors(
    path: str | os.PathLike[str],
    words: Sequence[str],
    vectors: Floats,
    format: str | None,
    overwrite: bool,
) -> None:
    path = to_local_path(path)
    format = format or ("binary" if file_reader.has_binary_extension(path) else "text")
    if format not in FORMATS:
        raise create_unknown_name_error("format", format, FORMATS)
    if path.is_dir() or (path.exists() and not overwrite):
        raise FileExistsError(f"{path} exists already; choose another path, or overwrite it")
    encoded = [_encode_word(word, format) for word in words]
    if format == "glove":
        _check_readable_without_header(encoded, vectors)
    path = path.resolve()
    with create_staging_path(path) as staging_path:
        with open_file(staging_path, "wb") as file:
            if format != "glove":
                file.write(b"%d %d\n" % vectors.shape)
            file.writelines(_iterate_records(encoded, vectors, format))
        commit_file(staging_path, path)


def _iterate_records(words: Sequence[bytes], vectors: Floats, format: str) -> Iterator[bytes]:
    row_format = b" ".join([b"%.9g"] * vectors.shape[1])  # Nine digits round-trip any float32.
    for word, vector in zip(words, vectors, strict=False):
        is_binary = format == "binary"
        values = (
            vector.astype("<f4").tobytes() if is_binary else row_format % tuple(vector.tolist())
        )
        yield b"%s %s\n" % (word, values)


def _encode_word(word: str, format: str) -> bytes:
    encoded = word.encode()
    is_valid = (_WORD if format == "binary" else _SPACED_WORD).fullmatch(encoded)
    if not is_valid or file_reader.contains_float(encoded) or len(encoded) > MAX_WORD_BYTES:
        raise ValueError(
            f"the word {word[:80]!r} could not be read back from the {format} format; "
            "tf_nlm.zoo.save keeps any word"
        )
    return encoded


def _check_readable_without_header(words: Sequence[bytes], vectors: Floats) -> None:
    lines = list(
        _iterate_records(words[: file_reader.WIDTH_INFERENCE_LINE_COUNT], vectors, "glove")
    )
    is_ambiguous = file_reader.HEADER_PATTERN.fullmatch(lines[0]) or words[0].startswith(
        "\ufeff".encode()
    )
    if is_ambiguous or file_reader.infer_width(lines) != vectors.shape[1]:
        raise ValueError("without a header these words could not be read back; use the text format")
