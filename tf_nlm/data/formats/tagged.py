"""Reads sentences with a tag on each word."""

import ast
import contextlib
import dataclasses
import itertools
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tf_nlm.data.examples import OUTSIDE_TAG, UNTYPED_LABEL, Tagged, join_tag, split_tags
from tf_nlm.data.formats.conll import DOCUMENT_START, are_entity_tags, parse_conll
from tf_nlm.data.formats.delimited import Dialect
from tf_nlm.data.formats.records import (
    Column,
    Record,
    Table,
    create_ambiguity_error,
    has_column,
    parse_table,
)
from tf_nlm.data.formats.report import ReadReport, fold_label, format_argument, format_value
from tf_nlm.data.formats.spans import tag_spans
from tf_nlm.data.lines import Lines, Paths, read_lines

# Each tuple of names takes precedence over the next.
WORD_NAMES = (("word", "words", "token", "tokens", "form"), ("text",))
TAG_NAMES = (
    ("nertags", "nertag", "ner"),
    ("tag", "tags", "label", "labels", "entity"),
    ("bio", "iob", "iob2", "biotag", "iobtag", "nerlabel", "nerlabels", "entities", "spans"),
    ("upos",),
    ("pos", "postag", "postags"),
)
SENTENCE_NAMES = ("sentence", "sentenceid", "sentid", "sentenceidx", "sentencenumber")

_LIST_ITEM = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9]++)"""
_LIST = re.compile(rf"\[\s*+(?:{_LIST_ITEM}[\s,]*+)*+\]")
_INTEGER = re.compile(r"-?[0-9]{1,9}(?:\.0)?")


@dataclasses.dataclass(frozen=True)
class _Columns:
    word: Column = ""
    tag: Column = ""
    sentence: Column = ""

    def is_header(self, names: Collection[str]) -> bool:
        has_words = has_column(names, self.word, list(itertools.chain(*WORD_NAMES)))
        return has_words and has_column(names, self.tag, list(itertools.chain(*TAG_NAMES)))

    def is_conll_header(self, names: Collection[str]) -> bool:
        return not any(map(str.isdecimal, names)) and self.is_header(names)


def read_tagged(
    path: Paths,
    encoding: str = "utf-8",
    *,
    word_column: Column = "",
    tag_column: Column = "",
    sentence_column: Column = "",
    tag_names: Sequence[str] = (),
    drop_labels: str | Iterable[str] = (),
    delimiter: str = "",
    quoting: str = "auto",
    header: bool | None = None,
    report: ReadReport | None = None,
) -> list[Tagged]:
    """Reads the sentences of CoNLL, CoNLL-U, CSV, TSV, JSON Lines or JSON files.

    A row holds a word and its tag, lists of words and of tags, or a text and its entities' offsets.

    Args:
        path: One or more files, as for `read_lines`.
        encoding: The encoding of a file that has no byte-order mark.
        word_column: A name, or a number from 1. By default the format or the header identifies it.
        tag_column: A name, or a number from 1. By default the entity tags, or else the POS tags.
        sentence_column: In a table with a word in each row, the column that identifies sentences.
        tag_names: The tag of each integer, from 0. Required for a file of integer tags.
        drop_labels: The words of entities with these labels, such as `"MISC"`, are tagged `O`.
        delimiter: One character. By default the header's, or the one that every line has.
        quoting: `"csv"` if quotes enclose fields, `"none"` if they are text, or `"auto"`.
        header: Whether the first row names the columns. By default the names must identify it.
        report: Receives what was skipped and merged. If None, a warning is emitted instead.

    Returns:
        The sentences in file order. A position is a prefix: `PER-B` is returned as `B-PER`, and
        `M-PER` as `I-PER`.

    Raises:
        ValueError: If a file is malformed, or has two plausible readings.
    """
    if isinstance(tag_names, str):
        raise ValueError(f"tag_names must be a list of tags, not the string {tag_names!r}")
    lines, read_report = read_lines(path, encoding), report or ReadReport()
    columns = _Columns(word_column, tag_column, sentence_column)
    dialect = Dialect(delimiter, quoting, header)
    documents = _read_documents(lines, dialect, columns, tag_names, read_report)
    sentences = drop_entities(list(itertools.chain(*documents)), drop_labels, read_report)
    if report is None:
        read_report.warn(lines.path)
    return sentences


def read_documents(lines: Lines) -> list[list[Tagged]]:
    """`read_tagged`, grouped by the `-DOCSTART-` lines."""
    return _read_documents(lines, Dialect(), _Columns(), (), ReadReport())


def drop_entities(
    sentences: list[Tagged], labels: str | Iterable[str], report: ReadReport
) -> list[Tagged]:
    """Returns the sentences with `O` for each tag of one of `labels`, in any letter case."""
    dropped = set(map(fold_label, [labels] if isinstance(labels, str) else labels))
    if not dropped:
        return sentences
    tags = [tag for sentence in sentences for tag in sentence.tags]
    parts = split_tags(tags)
    removed = {tag: label for tag, (_, label) in parts.items() if fold_label(label) in dropped}
    report.skipped.update(
        f"tags of the dropped label {format_value(removed[tag])}" for tag in tags if tag in removed
    )
    return [
        Tagged(x.words, [OUTSIDE_TAG if y in removed else y for y in x.tags]) for x in sentences
    ]


def _read_documents(
    lines: Lines, dialect: Dialect, columns: _Columns, tag_names: Sequence[str], report: ReadReport
) -> list[list[Tagged]]:
    documents: list[list[Tagged]] = [[]]
    for file in lines.files:
        file_sentences = []
        for words, tags in _parse_file(file, dialect, columns, report):
            if is_start := words[0].upper() == DOCUMENT_START:
                documents.append([])
            if words[is_start:]:
                file_sentences.append(Tagged(words[is_start:], tags[is_start:]))
                documents[-1].append(file_sentences[-1])
        _replace_integer_tags(file.path, file_sentences, tag_names)
    sentences = list(itertools.chain(*documents))
    if not sentences:
        raise ValueError(f"{lines.path} has no tagged words")

    tags = [tag for sentence in sentences for tag in sentence.tags]
    parts = split_tags(tags)
    spellings = report.merge_spellings(parts[tag][1] for tag in tags)
    canonical = {
        tag: prefix
        if (len(tag), label) == (1, UNTYPED_LABEL)
        else join_tag(prefix, spellings[label])
        for tag, (prefix, label) in parts.items()
    }
    for sentence in sentences:
        sentence.tags[:] = map(canonical.__getitem__, sentence.tags)
    return [document for document in documents if document]


def _replace_integer_tags(path: Path, sentences: list[Tagged], tag_names: Sequence[str]) -> None:
    tags = dict.fromkeys(tag for sentence in sentences for tag in sentence.tags)
    if not tags or not all(map(_INTEGER.fullmatch, tags)):
        return
    if not tag_names:
        raise ValueError(
            f"{path}: the tags are integers; pass their names in order with "
            f"{format_argument('tag_names')}, as in O,B-PER,I-PER"
        )
    for tag in tags:
        if not 0 <= float(tag) < len(tag_names):
            raise ValueError(
                f"{path} has the tag {tag}, and {format_argument('tag_names')} names the tags 0 to "
                f"{len(tag_names) - 1}"
            )
    for sentence in sentences:
        sentence.tags[:] = [tag_names[int(float(tag))] for tag in sentence.tags]


def _parse_file(
    file: Lines, dialect: Dialect, columns: _Columns, report: ReadReport
) -> Iterable[Tagged]:
    text, is_header = file.read_text(), columns.is_conll_header
    table = parse_table(file.path, text, dialect, is_header, report)
    if table is None:
        return parse_conll(file.path, text, dialect, columns.word, columns.tag, is_header, report)
    records = table.select_records(ReadReport())  # A blank row ends a sentence.
    word_name, tag_name = _choose_columns(table, columns, records[0])
    if table.delimiter and all(_is_list(x.fields.get(tag_name)) for x in records):
        return _parse_sentence_rows(table, word_name, tag_name)
    if any(isinstance(record.fields.get(tag_name), list) for record in records):
        return _parse_sentence_rows(table, word_name, tag_name)
    if any(_is_tag_sequence(record.fields.get(tag_name)) for record in records):
        return _parse_sentence_rows(table, word_name, tag_name)
    return _parse_word_rows(table, word_name, tag_name, columns.sentence)


def _choose_columns(table: Table, columns: _Columns, record: Record) -> tuple[str, str]:
    # Beside a list of tags, a single `label` is that of the whole sentence.
    lists = [name for name, x in record.fields.items() if isinstance(x, list) or _is_list(x)]
    tag_tiers = [[name for name in tier if name in lists] for tier in TAG_NAMES]
    if columns.tag == "":
        tag_name = table.choose_column("tag_column", *(filter(None, tag_tiers)), *TAG_NAMES)
        if "pos" in tag_name and (others := _find_entity_columns(table)):
            raise create_ambiguity_error(table.path, "tag_column", [tag_name, *others])
    else:
        tag_name = table.find_column("tag_column", columns.tag)
    if columns.word != "":
        return table.find_column("word_column", columns.word), tag_name
    if "text" in table.names and any(_has_spans(x.fields.get(tag_name)) for x in table.records):
        return "text", tag_name
    return table.choose_column("word_column", *WORD_NAMES), tag_name


def _find_entity_columns(table: Table) -> list[str]:
    """Returns the columns, other than one of phrase chunks, that hold only entity tags."""
    names = []
    for name in table.names:
        tags = {str(record.fields.get(name)) for record in table.records if record.fields}
        if "chunk" not in name and len(tags) > 1 and are_entity_tags(list(tags)):
            names.append(name)
    return names


def _is_list(field: Any) -> bool:
    return isinstance(field, str) and field.startswith("[") and field.endswith("]")


def _has_spans(field: Any) -> bool:
    return isinstance(field, list) and any(isinstance(item, list | dict) for item in field)


def _is_tag_sequence(field: Any) -> bool:
    tags = _split_tag_sequence(field) if isinstance(field, str) else []
    return len(tags) > 1 and (are_entity_tags(tags) or all(map(_INTEGER.fullmatch, tags)))


def _split_tag_sequence(field: str) -> list[str]:
    return field.replace(",", " ").split()


def _parse_sentence_rows(table: Table, word_name: str, tag_name: str) -> Iterator[Tagged]:
    for record in table.select_records(ReadReport()):
        words, tags = record.fields.get(word_name), record.fields.get(tag_name)
        try:
            if isinstance(tags, str):
                tags = _parse_list(tags) if _is_list(tags) else _split_tag_sequence(tags)
            if isinstance(words, str) and (tags == [] or _has_spans(tags)) and words != "[]":
                words, tags = tag_spans(words, list(tags or []))
            elif isinstance(words, str):
                is_list = bool(table.delimiter) and _is_list(words) and words[1] in "'\"]"
                words = _parse_list(words) if is_list else words.split()
            sentence = _create_sentence(words, tags)
        except ValueError as error:
            raise table.create_error(record, str(error)) from error
        if sentence.words:
            yield sentence


def _parse_list(field: str) -> Any:
    """Parses a list in a cell, as JSON, Python or NumPy writes it. NumPy writes no commas."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(field)
    # Python would concatenate adjacent strings.
    source = f"[{','.join(re.findall(_LIST_ITEM, field))}]" if _LIST.fullmatch(field) else field
    try:
        with warnings.catch_warnings(action="ignore"):
            items = ast.literal_eval(source)
        return [list(item) if isinstance(item, tuple) else item for item in items]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"{format_value(field)} is not a valid list") from None


def _create_sentence(words: Any, tags: Any) -> Tagged:
    if not (
        isinstance(words, list)
        and isinstance(tags, list)
        and len(words) == len(tags)
        and all(isinstance(word, str) and word for word in words)
        and all(type(tag) in (str, int, float) and str(tag).strip() for tag in tags)
    ):
        raise ValueError(
            f"each word needs one tag, such as B-PER; received the words {format_value(words)} and "
            f"the tags {format_value(tags)}"
        )
    return Tagged(words, [str(tag).strip() for tag in tags])


def _parse_word_rows(
    table: Table, word_name: str, tag_name: str, sentence_column: Column
) -> list[Tagged]:
    if sentence_column == "":
        names = (name for name in SENTENCE_NAMES if name in table.names and name != word_name)
        sentence_name = next(names, "")
    else:
        sentence_name = table.find_column("sentence_column", sentence_column)
    sentences: list[Tagged] = []
    current_id, is_open = "", False
    for record in table.records:
        fields = record.fields
        if not fields:
            is_open = is_open and bool(sentence_name)
            continue
        if fields.get(sentence_name) not in (None, "", current_id):  # It may be on one row only.
            current_id, is_open = fields[sentence_name], False
        try:
            words, tags = _create_sentence([fields.get(word_name)], [fields.get(tag_name)])
        except ValueError as error:
            raise table.create_error(record, str(error)) from error
        if not is_open:
            sentences.append(Tagged([], []))
        sentences[-1].words.extend(words)
        sentences[-1].tags.extend(tags)
        is_open = True
    if len(sentences) == 1 and all(" " in word for word in sentences[0].words[:10]):
        raise ValueError(
            f"{table.path}: each row has several words in the column {word_name}, and one tag in "
            f"{tag_name}; expected one word in each row, or lists of words and of tags"
        )
    return sentences
