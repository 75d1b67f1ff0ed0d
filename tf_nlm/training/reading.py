"""Calls the file reader for a task's example type, with the arguments of a recipe."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tf_nlm.common.validation import validate_text_list
from tf_nlm.data import (
    Labelled,
    Lines,
    Pair,
    ReadReport,
    Tagged,
    read_labelled,
    read_pairs,
    read_tagged,
)
from tf_nlm.data.examples import join_tag, split_tag, split_tags
from tf_nlm.data.formats.delimited import Dialect
from tf_nlm.data.formats.labeled import drop_examples
from tf_nlm.data.formats.records import TABLE_EXTENSIONS, list_columns
from tf_nlm.data.formats.report import fold_label
from tf_nlm.data.formats.tagged import drop_entities
from tf_nlm.data.formats.texts import read_texts
from tf_nlm.data.lines import has_extension
from tf_nlm.training.recipe import READER_KEYS, DataConfig

if TYPE_CHECKING:
    from tf_nlm.tasks import NetworkTask


_DIALECT_KEYS = ("delimiter", "quoting", "header")
_KEYS_BY_EXAMPLE_TYPE: dict[type, tuple[str, ...]] = {
    Labelled: ("text_column", "label_column", "drop_labels", *_DIALECT_KEYS),
    Tagged: (
        *("word_column", "tag_column", "sentence_column", "tag_names", "drop_labels"),
        *_DIALECT_KEYS,
    ),
    Pair: ("text_column", *_DIALECT_KEYS),
    str: ("text_column", *_DIALECT_KEYS),
}


def get_example_type(task_class: "type[NetworkTask]") -> type:
    """Raises `ValueError` if the task declares no `example_type`."""
    if task_class.example_type is None:
        raise ValueError(f"{task_class.__name__} has no loss, and so cannot be trained by itself")
    return task_class.example_type


def read_examples(
    task_class: "type[NetworkTask]", source: Iterable[Any], data: DataConfig, report: ReadReport
) -> Iterable[Any]:
    """Returns a task's examples, from the `Lines` of files or a list of examples.

    For a task of pairs, two files without a table extension are its sources and its targets.

    Raises:
        ValueError: If `data` sets an argument that the task's reader does not have.
    """
    example_type = get_example_type(task_class)
    task_name = task_class.__name__
    if not isinstance(source, Lines):
        return (
            source if example_type is str else _convert_examples(example_type, source, data, report)
        )
    if example_type not in _KEYS_BY_EXAMPLE_TYPE:
        raise ValueError(
            f"no file reader returns a {example_type.__name__}; "
            f"pass a {task_name} a list of examples"
        )
    keys = _KEYS_BY_EXAMPLE_TYPE[example_type]
    for key in READER_KEYS:
        if key not in keys and getattr(data, key) != getattr(DataConfig, key):
            raise ValueError(
                f"{key} does not apply to a {task_name}, which takes {', '.join(keys)}"
            )
    options = {key: getattr(data, key) for key in keys if key != "text_column"}
    paths = [file.path for file in source.files]
    columns = data.text_column.split(",")
    if example_type is str:
        return _read_text_lines(source, list_columns(columns), Dialect(**options), report)
    if example_type is Labelled:
        return read_labelled(paths, source.encoding, columns, **options, report=report)
    if example_type is Tagged:
        return _add_prefixes(read_tagged(paths, source.encoding, **options, report=report))
    if len(paths) == 2 and not all(has_extension(path, *TABLE_EXTENSIONS) for path in paths):
        return read_pairs(paths[0], paths[1], source.encoding, report=report)
    return read_pairs(paths, None, source.encoding, columns, **options, report=report)


def match_label_case(valid: list[Any], train: list[Any], report: ReadReport) -> list[Any]:
    """Returns `valid` with each label in the letter case that it has in `train`."""
    if not train or isinstance(train[0], Pair):
        return valid
    if isinstance(train[0], Labelled):
        labels = {str(example.label) for example in train}
    else:
        labels = {split_tag(tag)[1] for example in train for tag in example.tags}
    canonical_labels = {fold_label(label): label for label in sorted(labels)}

    def canonicalize_label(label: str) -> str:
        if label in labels or fold_label(label) not in canonical_labels:
            return label
        return report.merged.setdefault(label, canonical_labels[fold_label(label)])

    if isinstance(train[0], Labelled):
        return [Labelled(text, canonicalize_label(label)) for text, label in valid]
    return [
        Tagged(
            words,
            [join_tag(prefix, canonicalize_label(label)) for prefix, label in map(split_tag, tags)],
        )
        for words, tags in valid
    ]


def _convert_examples(
    example_type: type, source: Iterable[Any], data: DataConfig, report: ReadReport
) -> list[Any]:
    examples = [example_type(*example) for example in validate_text_list(source)]
    if example_type is Labelled:
        return drop_examples(examples, data.drop_labels, report)
    if example_type is Tagged:
        return _add_prefixes(drop_entities(examples, data.drop_labels, report))
    return examples


def _add_prefixes(sentences: list[Tagged]) -> list[Tagged]:
    """Converts suffix tags and bare tags to prefix tags, which are unambiguous in isolation."""
    tags = {tag for sentence in sentences for tag in sentence.tags}
    if invalid := [tag for tag in tags if not isinstance(tag, str)]:
        raise ValueError(f"each tag must be a string such as B-PER, not {invalid[0]!r}")
    replacements = {tag: join_tag(*x) for tag, x in split_tags(tags).items() if x != split_tag(tag)}
    if not replacements:
        return sentences
    return [
        Tagged(words, [replacements.get(tag, tag) for tag in tags]) for words, tags in sentences
    ]


def _read_text_lines(
    lines: Lines, columns: list[str], dialect: Dialect, report: ReadReport
) -> Iterable[str]:
    """Parses text as a table only on request, because a table is loaded into memory."""
    if not (columns or dialect.delimiter or dialect.header):
        return lines
    texts = (text for file in lines.files for text in read_texts(file, columns, dialect, report))
    return [part for text in texts for part in ([text] if isinstance(text, str) else text)]
