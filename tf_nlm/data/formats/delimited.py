"""Splits the lines of CSV and TSV files into fields."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tf_nlm.common.validation import check_choice
from tf_nlm.data.formats.report import format_argument, format_value

DELIMITERS = "\t,;|"
QUOTING_MODES = ("auto", "csv", "none")
MAX_FIELD_LENGTH = 10**8


class Row(NamedTuple):
    line_number: int
    fields: list[str]


@dataclass(frozen=True)
class Dialect:
    """The arguments that all readers share. Each default leaves the choice to the file."""

    delimiter: str = ""
    quoting: str = "auto"
    header: bool | None = None

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):  # A tab is hard to type in a shell.
            object.__setattr__(self, "delimiter", "\t")
        if len(self.delimiter) > 1 or self.delimiter in ('"', "\n", "\r", "\0"):
            raise ValueError(
                "delimiter must be 'tab' or one character other than a quote or a line ending, "
                f"not {self.delimiter!r}"
            )
        check_choice("quoting", self.quoting, QUOTING_MODES)
        if self.header not in (None, True, False):
            raise ValueError(f"header must be True, False or None, not {self.header!r}")


def split_line(line: str, delimiter: str) -> list[str]:
    """Splits one line. It is not known yet whether the line is a row, so nothing is an error."""
    try:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        fields = line.split(delimiter)
    return [field.strip() for field in fields]


def find_delimiter(path: Path, line: str, default: str) -> str:
    """Returns the delimiter of a file whose first row is `line`, if no header identifies it."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    candidates = ["\t"] if "\t" in line else [x for x in DELIMITERS if x in unquoted]
    if len(candidates) > 1:
        raise ValueError(
            f"{path}: the delimiter may be {' or '.join(map(repr, candidates))}; choose with "
            f"{format_argument('delimiter')}"
        )
    return candidates[0] if candidates else default


def split_rows(
    path: Path, lines: Sequence[str], start: int, delimiter: str, quoting: str
) -> list[Row]:
    """Returns the rows from the line at index `start` on, with their fields stripped.

    CSV follows RFC 4180. TSV has two conventions: spreadsheets quote fields as in CSV, and in
    corpora such as GLUE a quote is an ordinary character.
    """
    lines = lines[start:]
    if quoting == "csv" or (quoting == "auto" and delimiter != "\t"):
        rows = _split_quoted(path, lines, start, delimiter)
    else:
        rows = [Row(n, line.split(delimiter)) for n, line in enumerate(lines, start + 1)]
        if quoting == "auto" and any('"' in line for line in lines):
            rows = _choose_quoting(path, lines, start, rows)
    return [Row(number, [field.strip() for field in fields]) for number, fields in rows]


def _split_quoted(path: Path, lines: Sequence[str], start: int, delimiter: str) -> list[Row]:
    # The csv module rejects CR in an unquoted field. NUL, which no line contains, stands in for it.
    terminated = (line.replace("\r", "\0") + "\n" for line in lines)
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line_number = [], start + 1
    previous_limit = csv.field_size_limit(MAX_FIELD_LENGTH)
    try:
        for fields in reader:
            rows.append(Row(line_number, [field.replace("\0", "\n") for field in fields]))
            line_number = start + 1 + reader.line_num
    except csv.Error as error:
        cause = (
            f"a field is longer than the limit of {MAX_FIELD_LENGTH:,} characters"
            if "field limit" in str(error)
            else f"a quote is unmatched ({error}); if quotes are ordinary characters, pass "
            + format_argument("quoting", "none")
        )
        raise ValueError(f"{path}, line {line_number}: {cause}") from error
    finally:
        csv.field_size_limit(previous_limit)
    return rows


def _choose_quoting(path: Path, lines: Sequence[str], start: int, literal: list[Row]) -> list[Row]:
    """Returns the rows of the only TSV convention that can have produced `lines`."""
    try:
        quoted = _split_quoted(path, lines, start, "\t")
    except ValueError:
        return literal
    ends = [row.line_number for row in quoted[1:]] + [start + len(lines) + 1]
    # Each quoted row that has other field boundaries, with the literal rows that it covers.
    spanning: list[tuple[Row, list[Row]]] = []
    aligned: list[tuple[Row, Row]] = []
    for row, end in zip(quoted, ends, strict=True):
        covered = literal[row.line_number - start - 1 : end - start - 1]
        if len(covered) > 1 or 0 < len(row.fields) != len(covered[0].fields):
            spanning.append((row, covered))
        elif any(row.fields):
            aligned.append((row, covered[0]))

    if spanning:
        widths = {len(row.fields) for row, _ in aligned}
        is_quoted = _has_valid_widths([row for row, _ in spanning], widths)
        is_literal = _has_valid_widths([x for _, rows in spanning for x in rows], widths)
        if is_literal and any(len(rows) > 1 for _, rows in spanning):
            return literal  # The quotes enclose complete rows.
        if is_quoted != is_literal:
            return quoted if is_quoted else literal
        row = spanning[0][0]
    else:
        changed = [row for row, raw in aligned if any(map(_is_quoted, raw.fields))]
        if not changed:
            return literal
        if (uses_quoting := _detect_csv_writer([raw for _, raw in aligned])) is not None:
            return quoted if uses_quoting else literal
        row = changed[0]
    raise ValueError(
        f"{path}, line {row.line_number}: the quotes in "
        f"{format_value(lines[row.line_number - start - 1])} may enclose a field or be part of the "
        f"text; pass {format_argument('quoting', 'csv')} or {format_argument('quoting', 'none')}"
    )


def _has_valid_widths(rows: list[Row], other_widths: set[int]) -> bool:
    widths = {len(fields) for _, fields in rows if any(fields)}
    return widths <= other_widths if other_widths else len(widths) == 1 and widths != {1}


def _is_quoted(raw_field: str) -> bool:
    return raw_field.lstrip(" ").startswith('"')


def _detect_csv_writer(raw_rows: list[Row]) -> bool | None:
    """Returns whether a CSV writer produced the unparsed rows, or None if they do not show it."""
    fields = [field.strip() for row in raw_rows for field in row.fields if field.strip()]
    quoted = [field[1:-1] for field in fields if _is_quoted(field)]
    unquoted = [field for field in fields if not _is_quoted(field)]
    if any('""' in field for field in quoted):
        return True
    if any('"' in field for field in unquoted):
        return False
    # A writer quotes all fields, or all that are not numbers, or as Excel does, all with a comma.
    if all(re.fullmatch(r"[-+.,\deE]+|NA|TRUE|FALSE", field) for field in unquoted):
        return True
    for special in ",;":
        if all(special in x or not x for x in quoted) and not any(special in x for x in unquoted):
            return True
    return None
