"""Reads texts with one label each."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from tf_nlm.data.examples import Labelled
from tf_nlm.data.formats.delimited import Dialect
from tf_nlm.data.formats.records import (
    Column,
    Record,
    Table,
    has_column,
    is_json,
    is_null,
    list_columns,
    parse_headerless_table,
    parse_table,
)
from tf_nlm.data.formats.report import ReadReport, fold_label, format_argument, format_value
from tf_nlm.data.lines import Lines, Paths, read_lines, split_records

# The first name of each tuple takes precedence if a file has several of them.
LABELS = ("label", "labels", "goldlabel", "class", "category", "sentiment", "target", "intent")
TEXTS = ("text", "sentence", "review", "content", "body", "message", "comment", "tweet", "document")
PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("text", "sentence", "question")),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
MISSING_LABELS = ("", "NaN", "#N/A")
NO_CONSENSUS = "-"
"""The label of an SNLI or MultiNLI pair on which the annotators disagreed."""

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")

Label = str | int | float


def read_labelled(
    path: Paths,
    encoding: str = "utf-8",
    text_column: Column | Sequence[Column] = (),
    label_column: Column = "",
    *,
    drop_labels: Label | Iterable[Label] = (),
    delimiter: str = "",
    quoting: str = "auto",
    header: bool | None = None,
    report: ReadReport | None = None,
) -> list[Labelled]:
    """Reads the texts and labels of CSV, TSV, JSON Lines, JSON or fastText files.

    Rows with no text or no label are skipped, and labels that differ only in case are merged.

    Args:
        path: One or more files, as for `read_lines`.
        encoding: The encoding of a file that has no byte-order mark.
        text_column: A name or a number from 1, or two of those for pairs. By default a column with
            a conventional name, such as `text`, or `premise` with `hypothesis`.
        label_column: A name or a number from 1. By default a conventional name, such as `label`.
        drop_labels: Rows with these labels are skipped.
        delimiter: One character. By default the tab, comma, semicolon or `|` of the header.
        quoting: `"csv"` if quotes enclose fields, `"none"` if they are text, or `"auto"`.
        header: Whether the first row names the columns. By default the names must identify it.
        report: Receives what was skipped and merged. If None, a warning is emitted instead.

    Returns:
        The examples in file order. Each label is a string.

    Raises:
        ValueError: If a file is malformed, or has two plausible readings.
    """
    lines, dialect = read_lines(path, encoding), Dialect(delimiter, quoting, header)
    columns, read_report = list_columns(text_column), report or ReadReport()
    examples = []
    for file in lines.files:
        table = _parse_file(file, dialect, columns, label_column, read_report)
        examples += _create_examples(table, columns, label_column, read_report)
    examples = drop_examples(examples, drop_labels, read_report)
    spellings = read_report.merge_spellings(example.label for example in examples)
    if report is None:
        read_report.warn(lines.path)
    return [Labelled(text, spellings[label]) for text, label in examples]


def drop_examples(
    examples: list[Labelled], labels: Label | Iterable[Label], report: ReadReport
) -> list[Labelled]:
    """Returns the examples whose label is not among `labels`, in any letter case."""
    labels = [labels] if isinstance(labels, Label) else list(labels)
    if not labels:
        return examples
    dropped = {fold_label(_normalize_label(label)) for label in labels}
    remaining = []
    for example in examples:
        if fold_label(label := _normalize_label(example.label)) in dropped:
            report.skipped[f"rows with the dropped label {format_value(label)}"] += 1
        else:
            remaining.append(example)
    if not remaining:
        raise ValueError(f"{format_argument('drop_labels')} is {labels}, which drops every row")
    return remaining


def has_text_columns(names: Collection[str], columns: Sequence[str]) -> bool:
    """Whether a header has the requested text columns, or by default any conventional ones."""
    defaults = [*TEXTS, *(first for first, second in PAIRS if second in names)]
    return all(has_column(names, column, defaults) for column in columns or [""])


def choose_text_columns(table: Table, columns: Sequence[str], label_column: str = "") -> list[str]:
    """Returns the name of the text column, or of the two of a pair."""
    if len(columns) > 2:
        raise ValueError(f"there can be one text column or two, not {len(columns)}")
    if columns:
        return [table.find_column("text_column", column) for column in columns]
    for pair in PAIRS:
        if all(name in table.names and name != label_column for name in pair):
            return list(pair)
    names = [name for name in TEXTS if name != label_column]
    return [table.choose_column("text_column", names[:1], names)]


def _parse_file(
    file: Lines, dialect: Dialect, columns: list[str], label_column: Column, report: ReadReport
) -> Table:
    def is_header(names: Collection[str]) -> bool:
        return has_text_columns(names, columns) and has_column(names, label_column, LABELS)

    text = file.read_text()
    first_line = text.lstrip().partition("\n")[0]
    if _FASTTEXT_LABEL.search(first_line) and not (is_json(text) or columns or dialect.header):
        return _parse_fasttext(file.path, text)
    if table := parse_table(file.path, text, dialect, is_header, report):
        return table
    if dialect.header is False and columns and label_column != "":
        return parse_headerless_table(file.path, text, dialect)
    expected = " and ".join([*(columns or TEXTS[:1]), str(label_column) or LABELS[0]])
    raise ValueError(
        f"{file.path} has no header that names the columns {expected}; its first line is "
        f"{format_value(first_line.strip())}. Pass {format_argument('text_column')} and "
        f"{format_argument('label_column')}: as names, or as numbers together with "
        f"{format_argument('header', False)} or {format_argument('header', True)}"
    )


def _parse_fasttext(path: Path, text: str) -> Table:
    records = []
    terminator = "\n" if "\n" in text else ""
    for line_number, line in enumerate(split_records(text.rstrip() + terminator), start=1):
        fields = {"text": _FASTTEXT_LABEL.sub("", line), "label": _FASTTEXT_LABEL.findall(line)}
        records.append(Record(line_number, fields if line.strip() else {}))
    return Table(path, ["text", "label"], records)


def _create_examples(
    table: Table, columns: list[str], label_column: Column, report: ReadReport
) -> list[Labelled]:
    if label_column == "":
        label_name = table.choose_column("label_column", LABELS[:1], LABELS)
    else:
        label_name = table.find_column("label_column", label_column)
    text_names = choose_text_columns(table, columns, label_name)
    records = table.select_records(report)
    examples = []
    for record in records:
        first, *second = (table.get_text(record, name) for name in text_names)
        if first or any(second):
            text = (first, second[0]) if second else first
            examples.append(Labelled(text, _get_label(table, record, label_name)))
    is_nli = label_name == "goldlabel" or any(
        label.casefold() in ("entailment", "contradiction") for _, label in examples
    )
    missing = (*MISSING_LABELS, NO_CONSENSUS) if is_nli else MISSING_LABELS
    labeled = [example for example in examples if example.label not in missing]
    if not labeled:
        raise ValueError(
            f"{table.path}: the column {label_name if examples else text_names[0]} is empty"
        )
    report.skipped["rows with no text"] += len(records) - len(examples)
    report.skipped["rows with no label"] += len(examples) - len(labeled)
    return labeled


def _get_label(table: Table, record: Record, column: str) -> str:
    """Returns an empty string for a row that has no label."""
    value: Any = record.fields.get(column)
    if isinstance(value, list) and len(value) <= 1:  # Annotation tools export a list.
        value = value[0] if value else ""
    if table.delimiter and value is None:
        raise table.create_error(record, f"the row ends before the column {column}")
    if is_null(value):
        return ""
    if not isinstance(value, Label):
        raise table.create_error(
            record, f"the {column} must be one value, not {format_value(value)}"
        )
    return _normalize_label(value, ".," if table.delimiter == ";" else ".")


def _normalize_label(label: Label, decimal_marks: str = ".") -> str:
    """Writes a whole number without its decimals. Exactly three zeros may be a thousands group.

    >>> [_normalize_label(label) for label in (1.0, "1.00", "1,000", "1.000", True)]
    ['1', '1', '1,000', '1.000', 'True']
    """
    text = str(label).strip()
    match = re.fullmatch(rf"(-?\d+)[{decimal_marks}](?!000$)0+", text)
    return match[1] if match else text
