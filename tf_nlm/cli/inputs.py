"""Reads the inputs of a text command: its arguments, or its `--file`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from tf_nlm.data import ReadReport, read_lines
from tf_nlm.data.formats.delimited import Dialect
from tf_nlm.data.formats.pairs import MEDIA_NAMES, resolve_media_path
from tf_nlm.data.formats.records import list_columns
from tf_nlm.data.formats.report import format_argument
from tf_nlm.data.formats.texts import Text, read_texts
from tf_nlm.training.recipe import create_data_config


def read_inputs(
    options: Namespace, source_names: Sequence[str] = (), has_tab_pairs: bool = False
) -> list[Text]:
    """Returns the texts, or the pairs of a table that has two text columns."""
    if bool(options.texts) == bool(options.file):
        raise ValueError("pass either TEXT or --file")
    if options.texts:
        if options.set:
            raise ValueError(f"--{options.set[0][0].replace('_', '-')} applies only to --file")
        return list(options.texts)
    data_config, report = create_data_config(dict(options.set)), ReadReport()
    columns = list_columns(data_config.text_column.split(","))
    dialect = Dialect(data_config.delimiter, data_config.quoting, data_config.header)
    lines = read_lines(options.file, options.encoding)
    # Among several files, one may be empty.
    files = [x for x in lines.files if not x.path.is_file() or x.path.stat().st_size] or [lines]
    texts = [
        text
        for file in files
        for text in read_texts(file, columns, dialect, report, source_names, has_tab_pairs)
    ]
    report.warn(lines.path)
    return texts


def read_single_texts(options: Namespace, source_names: Sequence[str] = ()) -> list[str]:
    """`read_inputs`, for a command that takes no pairs."""
    inputs = read_inputs(options, source_names)
    texts = [text for text in inputs if isinstance(text, str)]
    if len(texts) < len(inputs):
        raise ValueError(
            f"{options.file} has two text columns, and this command reads one; choose it with "
            f"{format_argument('text_column')}"
        )
    return texts


def read_paths(options: Namespace) -> list[str]:
    """Returns image or audio paths. Paths in `--file` are relative to its directory."""
    names = read_single_texts(options, MEDIA_NAMES)
    if not options.file:
        return names
    directory = Path(options.file).parent if Path(options.file).is_file() else Path()
    return [name and str(resolve_media_path(directory, name)) for name in map(str.strip, names)]
