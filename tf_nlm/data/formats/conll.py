"""Parses the CoNLL formats: a word on each line, and a blank line after each sentence.

Most have no header. A column is identified only by a property that all its values have.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tf_nlm.data.examples import OUTSIDE_TAG, Tagged, split_tag, split_tags
from tf_nlm.data.formats.delimited import Dialect, Row, split_line
from tf_nlm.data.formats.records import (
    MAX_TITLE_LINES,
    Column,
    HeaderTest,
    create_ambiguity_error,
    find_column_index,
    normalize_column_name,
)
from tf_nlm.data.formats.report import TITLE_LINES, ReadReport, format_argument, format_value
from tf_nlm.data.lines import split_lines

DOCUMENT_START = "-DOCSTART-"
CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# The phrase types of CoNLL-2000 and CoNLL-2003, English and German.
CHUNK_LABELS = {
    *("NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"),
    *("NC", "VC", "PC"),
}
PLACEHOLDERS = {"", "-", "_", "*", "-X-"}

_METADATA = re.compile(r"# ?(\w[\w.]*( id)? =|new(doc|par)\s*$)|#(begin|end) document")
_GLOBAL_COLUMNS = re.compile(r"\s*# ?global\.columns ?=(.*)")
_GERMEVAL_SOURCE = re.compile(r"(?m)^#\t.*\[\d{4}-\d\d-\d\d\]")
_LABEL_STUDIO = re.compile(r"(.+?) -X- _ (.+)")
_INDEX = re.compile(r"[0-9]{1,18}([-.][0-9]+)?")

Block = list[Row]


def parse_conll(
    path: Path,
    text: str,
    dialect: Dialect,
    word_column: Column,
    tag_column: Column,
    is_header: HeaderTest,
    report: ReadReport,
) -> Iterator[Tagged]:
    """Yields the sentences. Each `DOCUMENT_START` is a sentence of its own."""
    blocks = _split_blocks(split_lines(text), dialect)
    rows = [row for block in blocks for row in block if not _is_document_start(row)]
    tabular = [row for row in rows if len(row.fields) > 1]
    if not tabular:
        raise ValueError(f"{path} has no header, and no line with a word and then its tag")
    # Titles and comments precede the words, so the last row is the one to rely on.
    reference = next((x for x in reversed(tabular) if x.fields[0][:1] != "#"), tabular[-1])
    width = len(reference.fields)
    names = [f"#{number}" for number in range(1, width + 1)]
    titles = [normalize_column_name(field) for field in rows[0].fields]
    if declared := _GLOBAL_COLUMNS.match(text):
        names = [normalize_column_name(name) for name in declared[1].split()]
    elif dialect.header is None and len(titles) == width and is_header(titles):
        names, blocks = titles, [[row for row in block if row is not rows[0]] for block in blocks]
    blocks = _remove_comments(blocks, reference, report)

    rows = [row for block in blocks for row in block if not _is_document_start(row)]
    if not rows:
        raise ValueError(f"{path} has a header and no rows")
    for line_number, fields in rows:
        if len(fields) != len(names):
            origin = "global.columns" if declared else f"line {reference.line_number}"
            raise ValueError(
                f"{path}, line {line_number}: expected {len(names)} columns, as in {origin}, not "
                f"{format_value(fields)}; if words or tags contain spaces, separate them by tabs"
            )
    columns = [list(column) for column in zip(*(row.fields for row in rows), strict=True)]
    is_numbered = len(names) > 2 and all(map(_INDEX.fullmatch, columns[0]))
    if is_numbered and names[0] == "#1" and _has_conll_u_heads(columns):
        names[: len(CONLL_U)] = CONLL_U

    word_index, tag_index = (
        None if column == "" else find_column_index(path, names, argument, column)
        for argument, column in (("word_column", word_column), ("tag_column", tag_column))
    )
    if word_index is None:
        word_index = _find_word_column(path, blocks, names, columns, tag_index)
    if tag_index is None:
        is_germeval = is_numbered and len(names) == 4 and bool(_GERMEVAL_SOURCE.search(text))
        tag_index = 2 if is_germeval else _find_tag_column(path, names, columns, word_index)
        _check_one_scheme(path, rows, tag_index, is_numbered)

    for sentence in _split_sentences(blocks, is_numbered and word_index != 0):
        if _is_document_start(sentence[0]):
            yield Tagged([DOCUMENT_START], [OUTSIDE_TAG])
            continue
        for line_number, fields in sentence:
            if not (fields[word_index] and fields[tag_index]):
                raise ValueError(f"{path}, line {line_number}: the word or its tag is empty")
        yield Tagged(*([row.fields[i] for row in sentence] for i in (word_index, tag_index)))


def are_entity_tags(tags: Sequence[str]) -> bool:
    """Whether each tag is `O` or has a position, such as `B`."""
    return all(prefix or not label for prefix, label in split_tags(tags).values())


def _split_blocks(lines: list[str], dialect: Dialect) -> list[Block]:
    """Returns the runs of lines that are not blank, split into fields."""
    numbered = [(n, line) for n, line in enumerate(lines, start=1) if not _METADATA.match(line)]
    groups = itertools.groupby(numbered, lambda item: not item[1].strip())
    texts = [[line for _, line in group] for is_blank, group in groups if not is_blank]
    # The first block, or the first line of the only block, may be a title.
    body = [line for block in texts[1:] for line in block] or [x for b in texts for x in b[1:] or b]
    body = [line for line in body if not line.upper().startswith(("#", DOCUMENT_START))] or body
    split = _create_splitter(body, dialect)
    rows = (Row(line_number, split(line)) for line_number, line in numbered)
    blocks = itertools.groupby(rows, lambda row: not "".join(row.fields).strip())
    return [list(block) for is_blank, block in blocks if not is_blank]


def _create_splitter(body: list[str], dialect: Dialect) -> Callable[[str], list[str]]:
    """The delimiter is a tab, a comma or a semicolon if every line has it, or else a space."""
    stripped = [line.strip(" \t") for line in body]
    common_delimiters = (x for x in "\t,;" if all(x in line for line in stripped))
    delimiter = dialect.delimiter or next(common_delimiters, " ")
    is_quoted = dialect.quoting == "csv"
    if dialect.quoting == "auto" and delimiter == "\t":
        quoted = [field for line in stripped if '"' in line for field in line.split("\t")]
        is_all_quoted = all(re.fullmatch(r'".*"\t".*"', line) for line in stripped)
        is_quoted = is_all_quoted or ('""""' in quoted and '"' not in quoted)
    elif dialect.quoting == "auto" and delimiter != " ":
        is_quoted = True
    delimiter_pattern = re.compile("[ \t]+" if delimiter == " " else re.escape(delimiter))

    def split(line: str) -> list[str]:
        line = line.strip(" \t")
        if match := " -X- _ " in line and _LABEL_STUDIO.fullmatch(line):
            return [match[1], "-X-", "_", match[2]]  # Its labels may contain spaces.
        if is_quoted:
            return split_line(line, delimiter) or [""]
        if delimiter == "\t":
            return [field for part in line.split("\t") if (field := part.strip(" "))] or [""]
        return delimiter_pattern.split(line)

    return split


def _is_document_start(row: Row) -> bool:
    return row.fields[0].upper().startswith(DOCUMENT_START)


def _remove_comments(blocks: list[Block], reference: Row, report: ReadReport) -> list[Block]:
    """Removes the comments before each sentence and a title before the first."""
    width = len(reference.fields)
    tag_indices = [i for i, field in enumerate(reference.fields) if are_entity_tags([field])]
    words = [row for block in blocks[1:] or blocks for row in block if row.fields[0][:1] != "#"]
    words = [row for row in words if len(row.fields) == width and not _is_document_start(row)]
    tag_indices = [i for i in tag_indices if are_entity_tags([row.fields[i] for row in words])]
    is_numbered = width > 2 and bool(words) and all(_INDEX.fullmatch(x.fields[0]) for x in words)

    def is_word(row: Row) -> bool:
        if len(row.fields) != width or (is_numbered and not _INDEX.fullmatch(row.fields[0])):
            return False
        return not tag_indices or any(are_entity_tags([row.fields[i]]) for i in tag_indices)

    def is_prose(row: Row) -> bool:
        has_tag = any(x == OUTSIDE_TAG or split_tag(x)[0] in ("B", "I") for x in row.fields[1:])
        return not (is_word(row) or has_tag or _is_document_start(row))

    cleaned = []
    for index, block in enumerate(blocks):
        start = 0
        if (
            index == 0
            and len(blocks) > 1
            and len(block) <= MAX_TITLE_LINES
            and all(map(is_prose, block))
        ):
            start = len(block)
        for row in block[start:]:
            is_comment = row.fields[0].startswith("#") and (is_numbered or is_prose(row))
            is_long = len(row.fields) != width and len(" ".join(row.fields).split()) > 2
            if not (is_comment or (index == 0 and tag_indices and is_long and is_prose(row))):
                break
            start += 1
        comment_rows = [row for row in block[:start] if row.fields[0].split()[:1] != ["#"]]
        report.skipped[TITLE_LINES if index == 0 else "comment lines"] += len(comment_rows)
        cleaned.append(block[start:])
    return cleaned


def _has_conll_u_heads(columns: list[list[str]]) -> bool:
    if len(columns) < len(CONLL_U):
        return False
    return all(head == "_" or head.isdecimal() for head in columns[CONLL_U.index("head")])


def _find_word_column(
    path: Path, blocks: list[Block], names: list[str], columns: list[list[str]], tag: int | None
) -> int:
    """Returns `FORM`, or else the first column that holds neither numbers nor the tags."""
    for name in ("form", "word", "token"):
        if name in names:
            return names.index(name)
    indices = [index for index in range(len(columns)) if index != tag]
    if tag is None and are_entity_tags(columns[0]) and not any(map(are_entity_tags, columns[1:])):
        indices.remove(0)  # The tag comes first, as in the MIT corpora.
    while len(indices) > 1 and len(columns) > 2 and all(map(_INDEX.fullmatch, columns[indices[0]])):
        indices.pop(0)
    sentences = [
        [row.fields[indices[0]] for row in block if not _is_document_start(row)] for block in blocks
    ]
    long_sentences = [words for words in sentences if len(words) > 2]
    if len(columns) > 2 and long_sentences and all(len(set(x)) == 1 for x in long_sentences):
        # It is constant in each sentence, as the name of a document is.
        raise create_ambiguity_error(path, "word_column", _describe_columns(columns, indices))
    return indices[0]


def _find_tag_column(path: Path, names: list[str], columns: list[list[str]], word: int) -> int:
    """Returns the only column of entity tags, or else `UPOS`, or else the only other column."""
    indices = [
        index
        for index, column in enumerate(columns)
        if index != word and not set(column) <= PLACEHOLDERS
    ]
    if len(columns) > 2:
        indices = [i for i in indices if i > word or not all(map(_INDEX.fullmatch, columns[i]))]

    def has_entities(column: list[str]) -> bool:
        pairs = zip(columns[word], column, strict=True)  # A column of lemmas may have the word O.
        return are_entity_tags(column) or any(y == OUTSIDE_TAG != x.upper() for x, y in pairs)

    candidates = [i for i in indices if names[i] not in CONLL_U[:-1] and has_entities(columns[i])]
    labels = {i: {x for _, x in split_tags(columns[i]).values()} - {""} for i in candidates}
    # A column has lower priority if it has phrase chunks, placeholders, or no entity.
    candidates = [i for i in candidates if not set() < labels[i] <= CHUNK_LABELS] or candidates
    candidates = [i for i in candidates if not labels[i] & PLACEHOLDERS] or candidates
    candidates = [i for i in candidates if labels[i]] or candidates[:1]
    candidates = candidates or [i for i in indices if names[i] == "upos"] or indices
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise ValueError(f"{path} has no column of tags")
    raise create_ambiguity_error(path, "tag_column", _describe_columns(columns, candidates))


def _describe_columns(columns: list[list[str]], indices: list[int]) -> list[str]:
    samples = (next((x for x in columns[i] if x != OUTSIDE_TAG), OUTSIDE_TAG) for i in indices)
    return [
        f"column {i + 1} ({format_value(x, 20)})" for i, x in zip(indices, samples, strict=True)
    ]


def _check_one_scheme(path: Path, rows: list[Row], tag_index: int, is_numbered: bool) -> None:
    """Rejects a tag with no position among tags that have one."""
    rows = [row for row in rows if not is_numbered or row.fields[0].isdecimal()]
    parts = split_tags(row.fields[tag_index] for row in rows)
    if any(prefix in ("B", "I") for prefix, _ in parts.values()):
        for line_number, fields in rows:
            prefix, label = parts[fields[tag_index]]
            if label and not prefix:
                raise ValueError(
                    f"{path}, line {line_number}: expected {len(fields)} columns, with a tag in "
                    f"column {tag_index + 1} such as O or B-PER, not {format_value(fields)}; to "
                    f"read a column as it is, pass {format_argument('tag_column')}"
                )


def _split_sentences(blocks: list[Block], is_numbered: bool) -> Iterator[Block]:
    """Also splits where a word's number restarts, or a sentence's number changes."""
    sentences = [
        list(rows) for block in blocks for _, rows in itertools.groupby(block, _is_document_start)
    ]
    for rows in sentences:
        if not is_numbered or _is_document_start(rows[0]):
            yield rows
            continue
        # CoNLL-U numbers a multiword token "1-2", and an empty node "1.1".
        rows = [row for row in rows if row.fields[0].isdecimal()]
        numbers = [int(row.fields[0]) for row in rows]
        steps = [second - first for first, second in itertools.pairwise(numbers)]
        counts_sentences = 0 in steps and min(steps) >= 0
        starts = [i for i, x in enumerate(steps, start=1) if (x > 0) == counts_sentences]
        yield from (rows[a:b] for a, b in itertools.pairwise([0, *starts, len(rows)]) if a < b)
