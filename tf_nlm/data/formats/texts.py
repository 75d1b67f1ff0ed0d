"""Reads the inputs of a model: the lines of a plain file, or the text column of a table."""

import re
from collections.abc import Collection, Sequence

from tf_nlm.data.formats.delimited import Dialect
from tf_nlm.data.formats.labeled import LABELS, TEXTS, choose_text_columns, has_text_columns
from tf_nlm.data.formats.pairs import LANGUAGES, find_pair_columns
from tf_nlm.data.formats.records import (
    MAX_TITLE_LINES,
    TABLE_EXTENSIONS,
    Table,
    is_json,
    parse_headerless_table,
    parse_table,
)
from tf_nlm.data.formats.report import ReadReport, format_argument, format_value
from tf_nlm.data.lines import Lines, has_extension, split_records

Text = str | tuple[str, str]


def read_texts(
    file: Lines,
    columns: Sequence[str],
    dialect: Dialect,
    report: ReadReport,
    source_names: Sequence[str] = (),
    has_tab_pairs: bool = False,
) -> list[Text]:
    """Returns a text for each line of a plain file, or for each row of a table.

    Args:
        file: One file.
        columns: The text column, or the two of a pair. By default those that `read_labelled` reads.
        dialect: With `header=False` and no `columns`, any file is plain.
        report: Receives what was skipped.
        source_names: Column names that take precedence, for a model that reads sources of pairs.
        has_tab_pairs: Whether a TSV file with no conventional header is plain.
    """
    text = file.read_text()
    if dialect.header is False and not columns:
        return list(split_records(text))
    is_declared = bool(columns or dialect.delimiter or dialect.header)
    is_table = is_declared or has_extension(file.path, *TABLE_EXTENSIONS)
    first_line = text.lstrip().partition("\n")[0].strip()

    def is_header(names: Collection[str]) -> bool:
        is_source = bool(source_names) and not columns
        if is_source and (find_pair_columns(names) or any(x in names for x in source_names)):
            has_texts = True
        else:
            has_texts = has_text_columns(names, columns)
        if is_table or not has_texts:
            return has_texts
        # A sentence may start with "Review, ". A header has no such space, or also names a label.
        is_prose = re.search("[,;|] ", first_line) and not any(x in names for x in LABELS)
        return len(names) > 1 and not is_prose

    if has_tab_pairs and not is_declared and "\t" in first_line:
        max_title_lines = 0
    else:
        max_title_lines = MAX_TITLE_LINES if is_table else 0
    if is_json(text) and not is_table and not _has_json_text(first_line, source_names):
        return list(split_records(text))
    table = parse_table(file.path, text, dialect, is_header, report, max_title_lines)
    if table is None and dialect.header is False:
        table = parse_headerless_table(file.path, text, dialect)
    if table is not None:
        return _select_texts(table, columns, source_names, report)
    if is_declared or (is_table and not (has_tab_pairs and "\t" in first_line)):
        raise ValueError(
            f"{file.path} has no header that names the column {' and '.join(columns) or 'text'}; "
            f"its first line is {format_value(first_line)}. Pass {format_argument('text_column')}: "
            f"a name, or a number together with {format_argument('header')}. With "
            f"{format_argument('header', False)} alone, each line is a text"
        )
    return list(split_records(text))


def _has_json_text(first_line: str, source_names: Sequence[str]) -> bool:
    names = "|".join([*TEXTS, "premise", "question", *source_names])
    return first_line in ("[", "[{") or bool(re.search(rf'(?i)"({names})(1|_?a)?"\s*:', first_line))


def _select_texts(
    table: Table, columns: Sequence[str], source_names: Sequence[str], report: ReadReport
) -> list[Text]:
    pair = find_pair_columns(table.names) if source_names and not columns else []
    if len(pair) == 2 and (table.delimiter or pair[0] not in LANGUAGES):
        names = pair[:1]
    elif not columns and any(name in table.names for name in source_names):
        names = [table.choose_column("text_column", source_names)]
    elif not columns and len(table.names) == 1:
        names = table.names
    else:
        names = choose_text_columns(table, columns)
    if len(table.names) == 1 and table.delimiter and table.records:
        # With one column, a blank row is an empty text.
        return [table.get_text(x, names[0]) if x.fields else "" for x in table.records]
    rows = ([table.get_text(x, name) for name in names] for x in table.select_records(report))
    return [(row[0], row[1]) if len(row) == 2 else row[0] for row in rows]
