"""N-gram models in the ARPA text format of SRILM and KenLM.

The format has two boundary tokens, `<s>` and `</s>`, and tf_nlm has one: the EOS token takes its
probability from `</s>`, and represents `<s>` in a context.

The format specifies no tokenizer, so its config is stored as JSON in comments before the header.
"""

import array
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.atomic_files import commit_file, create_staging_path, to_local_path
from tf_nlm.data.lines import open_file, read_file
from tf_nlm.models.kneser_ney import NGramTable
from tf_nlm.models.ngram import NGram
from tf_nlm.tasks import LanguageModel
from tf_nlm.text.registry import deserialize_tokenizer
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.text.word_tokenizer import EOS_TOKEN, UNK_TOKEN, WordTokenizer
from tf_nlm.zoo.registry import Location

ARPA_BOS, ARPA_EOS = "<s>", "</s>"
LN_10 = math.log(10)
ARPA_LOG_ZERO = -99
"""The value that represents log(0)."""
DEFAULT_UNK_LOG_PROB = -100.0
"""The log probability of `<unk>` in a file that lacks it, as in KenLM."""
WRITE_CHUNK_SIZE = 100_000

METADATA_PREFIX, METADATA_LINE_LENGTH = "# tf_nlm.metadata ", 200

_BOS_ID = -1
_METADATA_LINE = re.compile(r"#[ \t]*tf_nlm\.metadata[ \t]+(.*)")
_WORD = re.compile(r"[^\x00\t-\r ]+")


def read_arpa(
    path: Location, conventions: str | None = None, encoding: str = "utf-8"
) -> LanguageModel:
    """Reads an ARPA file, which may be compressed.

    Args:
        path: The file.
        conventions: The pre-tokenization rules of a `WordTokenizer`. By default, a file from
            `write_arpa` gets its stored tokenizer, and any other file a white space tokenizer.
        encoding: The file's text encoding.

    Returns:
        A `LanguageModel` with an `NGram` network.

    Raises:
        ValueError: If the file is corrupt. The message has the line number.
    """
    reader = _ArpaReader(path, encoding)
    ngram_counts = reader.read_header()
    line_numbers, word_indices, log_values = reader.read_section(1, ngram_counts[0])
    words = list(reader.ids)
    markers = _find_markers(words)
    if ARPA_BOS not in markers.values() or ARPA_EOS not in markers.values():
        reader.fail(f"the 1-grams must include {ARPA_BOS} and {ARPA_EOS}")
    tokenizer = _create_tokenizer(reader, [x for x in words if x not in markers], conventions)
    token_ids = {token: index for index, token in enumerate(tokenizer.vocabulary)}
    token_ids |= {ARPA_BOS: _BOS_ID, ARPA_EOS: tokenizer.eos_id}
    try:
        reader.ids = {word: token_ids[markers.get(word, word)] for word in words}
    except KeyError as error:
        reader.fail(f"the 1-gram {error} is not in the vocabulary of the file's tokenizer")
    ids = np.array(list(reader.ids.values()))[word_indices[:, 0]]
    tables = [_create_unigram_table(reader, line_numbers, ids, log_values, tokenizer)]
    for order, size in enumerate(ngram_counts[1:], start=2):
        tables.append(
            _create_ngram_table(reader, *reader.read_section(order, size), tables, tokenizer.eos_id)
        )
    reader.expect("\\end\\")
    network = NGram(len(tables))
    network.set_vocabulary_size(tokenizer.vocabulary_size)
    network.head.tables.fill(tables)
    return LanguageModel(network, tokenizer)


def write_arpa(model: LanguageModel, path: Location, *, overwrite: bool = False) -> Path:
    """Writes an n-gram model atomically, compressed if the name ends in `.gz`, `.bz2` or `.xz`.

    Args:
        model: A `LanguageModel` with an `NGram` network.
        path: The output file.
        overwrite: Whether to replace an existing file.

    Returns:
        The path that was written.

    Raises:
        ValueError: If `model` is not an n-gram model, or a token is `<s>` or `</s>` or contains
            ASCII white space.
        FileExistsError: If `path` exists and `overwrite` is false.
    """
    path = to_local_path(path)
    network = getattr(model, "network", None)
    if not isinstance(network, NGram) or not network.head.tables.sizes:
        raise ValueError("only an n-gram model that has its counts can be written as ARPA")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another path, or overwrite it")
    tokenizer, tables = model.tokenizer, network.head.tables.read()
    for index, word in enumerate(tokenizer.vocabulary):
        if index != tokenizer.eos_id and (
            word in (ARPA_BOS, ARPA_EOS) or not _WORD.fullmatch(word)
        ):
            raise ValueError(f"ARPA has no way to write the word {word!r}")
    with create_staging_path(path) as staging_path:
        with open_file(staging_path, "wt", encoding="utf-8", newline="\n") as file:
            file.writelines(_format_metadata(tokenizer, tables))
            file.write("\\data\\\n")
            for order, table in enumerate(tables, start=1):
                file.write(f"ngram {order}={len(table.keys) + (order == 1)}\n")
            for order in range(1, len(tables) + 1):
                file.write(f"\n\\{order}-grams:\n")
                file.writelines(_format_section(tables[:order], tokenizer, order < len(tables)))
            file.write("\n\\end\\\n")
        commit_file(staging_path, path)
    return path


def _format_metadata(tokenizer: Tokenizer, tables: list[NGramTable]) -> Iterator[str]:
    """KenLM skips lines that start with `#`, and SRILM all lines before the header."""
    config = tokenizer.get_config()
    if type(tokenizer) is WordTokenizer:
        del config["vocabulary"]  # The 1-grams list it.
    has_zeros = any(np.isneginf(log_values).any() for table in tables for log_values in table[1:])
    metadata = {"tokenizer": config, "has_zero_probabilities": has_zeros}
    # Spaces are escaped, since those at the end of a line would be lost.
    text = json.dumps(metadata, separators=(",", ":")).replace(" ", "\\u0020")
    for start in range(0, len(text), METADATA_LINE_LENGTH):
        yield f"{METADATA_PREFIX}{text[start : start + METADATA_LINE_LENGTH]}\n"


def _find_markers(words: list[str]) -> dict[str, str]:
    """Maps the file's spelling of each marker to the lower-case one.

    Beside `<unk>`, for example, `<UNK>` is an ordinary word.
    """
    markers = {}
    for marker in (ARPA_BOS, ARPA_EOS, UNK_TOKEN):
        spellings = [word for word in words if word.lower() == marker]
        if spellings:
            markers[marker if marker in spellings else spellings[0]] = marker
    return markers


def _create_tokenizer(
    reader: "_ArpaReader", words: list[str], conventions: str | None
) -> Tokenizer:
    has_unicode_spaces = any(word.split() != [word] for word in words)
    default_config = {"conventions": "ascii_spaces" if has_unicode_spaces else "spaces"}
    config = reader.metadata.get("tokenizer", default_config)
    if conventions is not None:
        config = {**({} if "vocabulary" in config else config), "conventions": conventions}
    if "vocabulary" not in config and EOS_TOKEN in words:
        reader.fail(
            f"the 1-gram {EOS_TOKEN} is reserved for the end of a sentence; rename that word"
        )
    try:
        return deserialize_tokenizer({"vocabulary": [EOS_TOKEN, UNK_TOKEN, *words], **config})
    except (TypeError, ValueError) as error:
        raise ValueError(f"{reader.path}: cannot create its tokenizer: {error}") from error


class _ArpaReader:
    def __init__(self, path: Location, encoding: str) -> None:
        self.path = path
        self.ids: dict[str, int] = {}
        self.metadata: dict[str, Any] = {}
        numbered = enumerate(read_file(to_local_path(path), encoding), start=1)
        self._lines = ((n, text) for n, line in numbered if (text := line.strip(" \t")))
        self._advance()

    def fail(self, message: str, line_number: int | None = None) -> NoReturn:
        raise ValueError(f"{self.path}, line {line_number or self._line_number}: {message}")

    def expect(self, marker: str) -> None:
        if self._line.lower() != marker:
            self.fail(f"expected {marker}, but {self._describe_line()}")
        self._advance()

    def read_header(self) -> list[int]:
        """Returns the n-gram count of each order. Text before the header is a comment."""
        metadata_parts = []
        while self._line and self._line.lower() != "\\data\\":
            if metadata_line := _METADATA_LINE.fullmatch(self._line):
                metadata_parts.append(metadata_line[1])
            self._advance()
        if metadata_parts:
            self.metadata = self._parse_metadata("".join(metadata_parts))
        self.expect("\\data\\")
        counts: list[int] = []
        while match := re.fullmatch(rf"(?i)ngram\s+{len(counts) + 1}\s*=\s*(\d+)", self._line):
            counts.append(int(match[1]))
            self._advance()
        return counts or self.fail(f"expected ngram 1=COUNT, but {self._describe_line()}")

    def read_section(
        self, order: int, size: int
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Returns each n-gram's line number, ids, and natural log probability and backoff."""
        self.expect(f"\\{order}-grams:")
        line_numbers, ids, log_values = array.array("i"), array.array("i"), array.array("f")
        while self._line and not self._line.startswith("\\"):
            fields = [field for field in self._line.replace("\t", " ").split(" ") if field]
            words, backoff = fields[1 : order + 1], fields[order + 1 :] or ["0"]
            if len(words) < order or len(backoff) > 1:
                self.fail(f"expected a log probability, {order} words and an optional backoff")
            if order == 1:
                self.ids.setdefault(words[0], len(self.ids))
            try:
                ids.extend([self.ids[word] for word in words])
                log_values.extend((float(fields[0]), float(backoff[0])))
            except KeyError as error:
                self.fail(f"the word {error} is not among the 1-grams")
            except ValueError as error:
                self.fail(str(error))
            if not (log_values[-2] <= 0 and log_values[-1] < math.inf):
                self.fail("a log probability must be at most 0, and a backoff weight finite")
            line_numbers.append(self._line_number)
            self._advance()
        if len(line_numbers) != size:
            self.fail(
                f"the header promises {size} {order}-grams, but there are {len(line_numbers)}"
            )
        log_array = np.array(log_values).reshape(-1, 2)
        if self.metadata.get("has_zero_probabilities"):
            log_array[log_array == ARPA_LOG_ZERO] = -np.inf
        return np.array(line_numbers), np.array(ids).reshape(-1, order), log_array * LN_10

    def _parse_metadata(self, text: str) -> dict[str, Any]:
        try:
            metadata = json.loads(text)
        except (ValueError, RecursionError):
            metadata = None
        if not isinstance(metadata, dict) or not isinstance(metadata.get("tokenizer"), dict):
            self.fail(
                f"expected a JSON object with a tokenizer in the {METADATA_PREFIX}lines above"
            )
        return metadata

    def _advance(self) -> None:
        self._line_number, self._line = next(self._lines, (getattr(self, "_line_number", 0), ""))

    def _describe_line(self) -> str:
        return f"found {self._line[:40]!r}" if self._line else "the file ends"


def _create_unigram_table(
    reader: _ArpaReader,
    line_numbers: NDArray[Any],
    ids: NDArray[Any],
    log_values: NDArray[Any],
    tokenizer: Tokenizer,
) -> NGramTable:
    _argsort_unique(reader, ids, line_numbers)
    size, eos_id = tokenizer.vocabulary_size, tokenizer.eos_id
    log_probs = np.full(size, DEFAULT_UNK_LOG_PROB * LN_10, np.float32)
    log_backoffs = np.zeros(size, np.float32)
    has_log_prob, has_backoff = ids != _BOS_ID, ids != eos_id
    log_probs[ids[has_log_prob]] = log_values[has_log_prob, 0]
    log_backoffs[np.where(ids == _BOS_ID, eos_id, ids)[has_backoff]] = log_values[has_backoff, 1]
    return NGramTable(np.arange(size), log_probs, log_backoffs)


def _create_ngram_table(
    reader: _ArpaReader,
    line_numbers: NDArray[Any],
    ids: NDArray[Any],
    log_values: NDArray[Any],
    lower_tables: list[NGramTable],
    eos_id: int,
) -> NGramTable:
    # An n-gram with a boundary token in its interior never matches a sentence.
    is_usable = (ids[:, 1:] != _BOS_ID).all(axis=1) & (ids[:, :-1] != eos_id).all(axis=1)
    line_numbers, ids, log_values = line_numbers[is_usable], ids[is_usable], log_values[is_usable]
    ids[ids == _BOS_ID] = eos_id
    vocabulary_size, keys = len(lower_tables[0].keys), ids[:, 0].astype(np.int64)
    for table, column in zip(lower_tables, ids.T[1:], strict=True):
        rows = np.searchsorted(table.keys, keys)
        for line_number in line_numbers[np.append(table.keys, -1)[rows] != keys]:
            reader.fail(
                "this n-gram without its last word is missing from the shorter ones", line_number
            )
        keys = rows * vocabulary_size + column
    sort_indices = _argsort_unique(reader, keys, line_numbers)
    log_values[ids[:, -1] == eos_id, 1] = 0  # The next sentence has an empty context.
    return NGramTable(keys[sort_indices], log_values[sort_indices, 0], log_values[sort_indices, 1])


def _argsort_unique(
    reader: _ArpaReader, keys: NDArray[Any], line_numbers: NDArray[Any]
) -> NDArray[np.intp]:
    """Returns the indices that sort `keys`, and fails if a key is repeated."""
    sort_indices = np.argsort(keys, kind="stable")
    for line_number in line_numbers[sort_indices[1:]][np.diff(keys[sort_indices]) == 0]:
        reader.fail("this n-gram is listed twice", line_number)
    return sort_indices


def _format_section(
    tables: list[NGramTable], tokenizer: Tokenizer, has_backoffs: bool
) -> Iterator[str]:
    """Yields the lines of the highest order in `tables`."""
    target_words, context_words = (np.array(tokenizer.vocabulary, object) for _ in range(2))
    target_words[tokenizer.eos_id], context_words[tokenizer.eos_id] = ARPA_EOS, ARPA_BOS
    keys = tables[-1].keys
    log_probs, log_backoffs = (
        np.where(x > -np.inf, x / LN_10, ARPA_LOG_ZERO) for x in tables[-1][1:]
    )
    line_format = "{:.8g}\t{}\t{:.8g}\n" if has_backoffs else "{:.8g}\t{}\n"
    if len(tables) == 1:
        yield line_format.format(ARPA_LOG_ZERO, ARPA_BOS, log_backoffs[tokenizer.eos_id])
        log_backoffs[tokenizer.eos_id] = 0
    for start in range(0, len(keys), WRITE_CHUNK_SIZE):
        chunk = slice(start, start + WRITE_CHUNK_SIZE)
        rows, ids = np.divmod(keys[chunk], len(target_words))
        texts = target_words[ids]
        for table in tables[-2::-1]:
            rows, ids = np.divmod(table.keys[rows], len(target_words))
            texts = context_words[ids] + " " + texts
        yield from map(
            line_format.format, log_probs[chunk].tolist(), texts, log_backoffs[chunk].tolist()
        )
