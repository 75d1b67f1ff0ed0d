"""Reads CSV, TSV, JSON Lines and JSON arrays as records with named fields."""

import functools
import itertools
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tf_nlm.data.formats.delimited import (
    DELIMITERS,
    Dialect,
    Row,
    find_delimiter,
    split_line,
    split_rows,
)
from tf_nlm.data.formats.report import (
    BLANK_ROWS,
    TITLE_LINES,
    ReadReport,
    format_argument,
    format_value,
    join_bounded,
)
from tf_nlm.data.lines import has_extension, split_lines, split_records

TABLE_EXTENSIONS = ("tsv", "csv", "jsonl", "ndjson", "json")
MAX_TITLE_LINES = 20

Column = str | int
"""A name, or a number from 1."""
HeaderTest = Callable[[Collection[str]], bool]

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SURROGATE = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    """Keyed by `normalize_column_name`. A blank row has none; a short row lacks the last ones."""


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]
    """The column names, in order. A column with no name has `#` and its number."""
    records: list[Record]
    delimiter: str = ""
    """Empty for JSON."""

    def find_column(self, argument: str, column: Column) -> str:
        """Returns the name of the column that the user chose with `argument`."""
        return self.names[find_column_index(self.path, self.names, argument, column)]

    def choose_column(self, argument: str, *tiers: Sequence[str]) -> str:
        """Returns the only column with a name in the first of `tiers` that matches any."""
        for tier in tiers:
            if len(candidates := [name for name in self.names if name in tier]) == 1:
                return candidates[0]
            if candidates:
                raise create_ambiguity_error(self.path, argument, candidates)
        raise ValueError(
            f"{self.path} has no column named {tiers[0][0]}; choose among "
            f"{format_names(self.names)} with {format_argument(argument)}"
        )

    def select_records(self, report: ReadReport) -> list[Record]:
        """Returns the records that are not blank, and counts the others."""
        records = [record for record in self.records if record.fields]
        if not records:
            raise ValueError(f"{self.path} has a header and no rows")
        report.skipped[BLANK_ROWS] += len(self.records) - len(records)
        return records

    def get_text(self, record: Record, column: str) -> str:
        """Returns a stripped field. JSON's null is an empty text."""
        value = record.fields.get(column)
        if column in record.fields and is_null(value):
            return ""
        if not isinstance(value, str):
            received = f"; received {format_value(value)}" if column in record.fields else ""
            raise self.create_error(record, f"{column} is missing or not a string{received}")
        return value.strip()

    def create_error(self, record: Record, message: str) -> ValueError:
        return ValueError(f"{self.path}, line {record.line}: {message}")


def normalize_column_name(name: str) -> str:
    """Case-folds `name`, and removes spaces and punctuation.

    >>> normalize_column_name(" Sentence #1 ")
    'sentence1'
    """
    return re.sub(r"[\W_]", "", name.casefold())


def is_null(value: Any) -> bool:
    """pandas writes a missing value to JSON as null, and Python's json module as NaN."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def is_number(column: Column) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}", str(column).strip()))


def list_columns(columns: Column | Sequence[Column]) -> list[str]:
    """Returns the columns that an argument names, without empty ones."""
    values = [columns] if isinstance(columns, str | int) else columns
    return [name for value in values if (name := str(value).strip())]


def has_column(names: Collection[str], column: Column, defaults: Collection[str]) -> bool:
    """Whether a header has the requested column. A number or no request needs a default name."""
    if column != "" and normalize_column_name(str(column)) in names:
        return True
    return (column == "" or is_number(column)) and any(name in names for name in defaults)


def find_column_index(path: Path, names: Sequence[str], argument: str, column: Column) -> int:
    if (name := normalize_column_name(str(column))) in names:
        return names.index(name)
    if is_number(column) and 1 <= int(column) <= len(names):
        return int(column) - 1
    named = [name for name in names if not name.startswith("#")]
    raise ValueError(
        f"{path} has the columns 1 to {len(names)}{f' ({format_names(named)})' if named else ''}, "
        f"and {format_argument(argument)} is {column!r}"
    )


def format_names(names: Sequence[str]) -> str:
    return join_bounded([name[:40] for name in names])


def create_ambiguity_error(path: Path, argument: str, candidates: Sequence[str]) -> ValueError:
    return ValueError(
        f"{path}: cannot tell which of {format_names(candidates)} is the "
        f"{argument.replace('_', ' ')}; choose with {format_argument(argument)}"
    )


def parse_table(
    path: Path,
    text: str,
    dialect: Dialect,
    is_header: HeaderTest,
    report: ReadReport,
    max_title_lines: int = MAX_TITLE_LINES,
) -> Table | None:
    """Parses JSON, or delimited text whose header is declared by `dialect` or passes `is_header`.

    Returns:
        None for any other text.
    """
    if is_json(text) and not dialect.delimiter:
        return _parse_json(path, text)
    if dialect.header is False:
        return None
    # If even the first line ends in a lone CR, so do the rows, whatever their fields contain.
    lines = split_lines(text) if re.match(r"[^\r\n]*+\r++(?!\n)", text) else split_records(text)
    nonblank_indices = (index for index, line in enumerate(lines) if line.strip(f"{DELIMITERS} "))
    indices = list(itertools.islice(nonblank_indices, max_title_lines + 1))
    for title_count, index in enumerate(indices):
        for delimiter in dialect.delimiter or (x for x in DELIMITERS if x in lines[index]):
            if is_header([normalize_column_name(x) for x in split_line(lines[index], delimiter)]):
                report.skipped[TITLE_LINES] += title_count
                return _parse_delimited(path, lines, index, delimiter, dialect.quoting)
    if not indices:
        return None
    if not dialect.delimiter and any(is_json(lines[index]) for index in indices[1:2]):
        return _parse_json(path, text)  # Its error names the line above the first object.
    first_line = lines[indices[0]]
    if dialect.header or is_header([normalize_column_name(first_line)]):
        delimiter = dialect.delimiter or find_delimiter(
            path, first_line, _get_default_delimiter(path)
        )
        return _parse_delimited(path, lines, indices[0], delimiter, dialect.quoting)
    return None


def parse_headerless_table(path: Path, text: str, dialect: Dialect) -> Table:
    """Parses delimited text whose first row is data."""
    lines = split_records(text)
    first_line = next((line for line in lines if line.strip()), "")
    delimiter = dialect.delimiter or find_delimiter(path, first_line, _get_default_delimiter(path))
    rows = split_rows(path, lines, 0, delimiter, dialect.quoting)
    width = next((len(fields) for _, fields in rows if any(fields)), 1)
    return _create_table(path, [""] * width, rows, delimiter)


def _get_default_delimiter(path: Path) -> str:
    """Returns the delimiter of a table with one column."""
    return "," if has_extension(path, "csv") else "\t"


def _parse_delimited(
    path: Path, lines: Sequence[str], header_index: int, delimiter: str, quoting: str
) -> Table:
    (_, titles), *rows = split_rows(path, lines, header_index, delimiter, quoting)
    names = list(map(normalize_column_name, titles))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(
            f"{path}, line {header_index + 1}: two columns are named {format_value(repeated[0])}"
        )
    while len(names) > 1 and not names[-1]:
        names.pop()
    return _create_table(path, names, rows, delimiter)


def _create_table(path: Path, titles: list[str], rows: list[Row], delimiter: str) -> Table:
    names = [title or f"#{number}" for number, title in enumerate(titles, start=1)]
    # Concatenated files repeat the header. With one column, such a row may as well be a text.
    can_repeat = len(titles) > 1 and any(titles)
    records = []
    for line_number, fields in rows:
        if any(fields[len(names) :]):
            raise ValueError(
                f"{path}, line {line_number}: more cells than the "
                f"{'header has names' if any(titles) else 'first row has'} ({len(fields)}, "
                f"expected {len(names)}); put a text that contains {delimiter!r} between quotes"
            )
        pairs = list(zip(titles, fields, strict=False))
        is_repeated = (
            can_repeat
            and len(pairs) == len(titles)
            and all(normalize_column_name(field) == title for title, field in pairs)
        )
        is_blank = is_repeated or not any(fields)
        records.append(
            Record(line_number, {} if is_blank else dict(zip(names, fields, strict=False)))
        )
    while records and not records[-1].fields:
        records.pop()
    return Table(path, names, records, delimiter)


def _parse_json(path: Path, text: str) -> Table:
    items: Iterator[tuple[int, Any]]
    lines = split_lines(text)
    if text.lstrip().startswith("["):  # The items of an array are counted as its lines.
        items = enumerate(_load_json(path, 1, "\n".join(lines)), start=1)
    else:
        numbered = ((n, line.removeprefix("\ufeff")) for n, line in enumerate(lines, start=1))
        items = ((n, _load_json(path, n, line)) for n, line in numbered if line.strip())
    normalize = functools.cache(normalize_column_name)
    records = []
    for number, item in items:
        if not isinstance(item, dict):
            raise ValueError(f"{path}, line {number}: not a JSON object")
        fields: dict[str, Any] = {}
        for key, value in _flatten_object(item):
            if normalize(key) not in fields or normalize(key) == key:  # `text` precedes `_text`.
                fields[normalize(key)] = value
            strings = value if isinstance(value, list) else [value]
            if any(
                isinstance(x, str) and not x.isascii() and _SURROGATE.search(x) for x in strings
            ):
                fields[normalize(key)] = _InvalidText()
        records.append(Record(number, fields))
    names = dict.fromkeys(name for record in records for name in record.fields)
    return Table(path, list(names), records)


class _InvalidText:
    """Replaces a field that cannot be encoded. It is an error only if that field is read."""

    def __repr__(self) -> str:
        return "an unpaired surrogate escape, such as \\ud83d"


def _flatten_object(item: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Names the fields of a nested object `outer.inner`, or in a `translation`, by language."""
    for key, value in item.items():
        if isinstance(value, dict):
            prefix = "" if normalize_column_name(key) == "translation" else f"{key}."
            yield from ((prefix + name, inner) for name, inner in value.items())
        else:
            yield key, value


def _load_json(path: Path, first_line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line}: not valid JSON ({error.msg})") from error
    except ValueError as error:  # An integer with too many digits.
        raise ValueError(f"{path}, line {first_line}: not valid JSON ({error})") from error
    except RecursionError:
        raise ValueError(
            f"{path}, line {first_line}: JSON is nested too deeply; the limit is Python's "
            f"recursion limit of {sys.getrecursionlimit():,}"
        ) from None
