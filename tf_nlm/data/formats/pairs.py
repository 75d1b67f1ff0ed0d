"""Reads sources with their targets: translations, captions and transcripts."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from tf_nlm.data.examples import Pair
from tf_nlm.data.formats.delimited import Dialect, Row, find_delimiter, split_rows
from tf_nlm.data.formats.records import (
    MAX_TITLE_LINES,
    Column,
    Table,
    format_names,
    is_number,
    list_columns,
    normalize_column_name,
    parse_table,
)
from tf_nlm.data.formats.report import (
    BLANK_ROWS,
    TITLE_LINES,
    ReadReport,
    format_argument,
    format_value,
)
from tf_nlm.data.lines import Lines, Paths, read_lines, split_records

MEDIA_NAMES = (
    *("image", "audio", "path", "file", "filename", "filepath", "wav", "imagename"),
    *("imagepath", "audiopath", "audiofilepath", "wavfilename"),
)
SOURCES = ("source", "src", "input", *MEDIA_NAMES, "text", "sentence")
DESCRIPTIONS = ("caption", "transcript", "transcription")
TARGETS = (
    *("target", "tgt", "trg", "output", "translation", *DESCRIPTIONS),
    *("text", "sentence", "word", "label"),
)
# These pairs take precedence over any other names in the header.
NAME_PAIRS = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg")),
    *(("input", "output"), ("input", "target")),
)
_LANGUAGE_NAMES = (
    "ar arabic cs czech de german deutsch en english es spanish fr french it italian ja japanese "
    "ko korean nl dutch pl polish pt portuguese ru russian sv swedish tr turkish zh chinese"
)
LANGUAGES = _LANGUAGE_NAMES.split()
_AUDIO_EXTENSIONS = (
    "wav|wave|wavex|w64|rf64|bwf|flac|ogg|oga|opus|mp[123]|aif[fc]?|au|snd|caf|sph|nist|voc|avr|"
    "htk|iff|svx|8svx|paf|pvf|sd2|sds|sf|ircam|wve|xi|mat[45]?|mpc|mpc2k|m4a|aac"
)
_IMAGE_EXTENSIONS = "jpe?g|jpe|jfif|jp2|a?png|webp|avif|heic|bmp|gif|tiff?|p[bgnp]m|tga"
# Flickr's lists number each image's captions, as in `dog.jpg#0`.
_MEDIA_FILE = re.compile(rf"(?i)(.+\.(?:{_AUDIO_EXTENSIONS}|{_IMAGE_EXTENSIONS}))(?:#\d+)?")


def read_pairs(
    path: Paths,
    targets: Paths | None = None,
    encoding: str = "utf-8",
    columns: Sequence[Column] = (),
    *,
    delimiter: str = "",
    quoting: str = "auto",
    header: bool | None = None,
    report: ReadReport | None = None,
) -> list[Pair]:
    """Reads the pairs of two aligned files, or of TSV, CSV, JSON Lines or JSON files.

    Args:
        path: One or more files, as for `read_lines`.
        targets: Files with a target on each line. `path` then has a source on each line.
        encoding: The encoding of a file that has no byte-order mark.
        columns: The source and target columns, each a name or a number from 1. By default those
            with conventional names, such as `image` and `caption` or two languages; or without a
            header, the first two.
        delimiter: One character. By default that of the header, or without a header, a tab.
        quoting: `"csv"` if quotes enclose fields, `"none"` if they are text, or `"auto"`.
        header: Whether the first row names the columns. By default the names must identify it.
        report: Receives what was skipped. If None, a warning is emitted instead.

    Returns:
        The pairs in file order. Sources that name audio or image files are paths, resolved from
        the directory of `path`.

    Raises:
        ValueError: If a file is malformed, or has two plausible readings.
        FileNotFoundError: If an audio or image file does not exist.
    """
    lines, dialect = read_lines(path, encoding), Dialect(delimiter, quoting, header)
    requested, read_report = list_columns(columns), report or ReadReport()
    if targets is not None:
        pairs = _create_pairs(
            lines.path, _align_lines(lines, read_lines(targets, encoding)), read_report
        )
    elif len(requested) not in (0, 2):
        raise ValueError(
            f"{format_argument('columns')} must name two columns, the source's and the target's, "
            f"not {requested}"
        )
    else:
        pairs = []
        for file in lines.files:
            pairs += _create_pairs(
                file.path, _read_rows(file, dialect, requested, read_report), read_report
            )
    if report is None:
        read_report.warn(lines.path)
    return pairs


def find_pair_columns(names: Collection[str]) -> list[str]:
    """Returns the source and target column names, or another count of names if ambiguous."""
    for pair in NAME_PAIRS:
        if all(name in names for name in pair):
            return list(pair)
    languages = [name for name in names if name in LANGUAGES]
    targets = [name for name in TARGETS if name in names]
    sources = [name for name in SOURCES if name in names and name not in targets[:1]]
    if not (sources and targets):
        return languages if len(languages) > 1 else []
    media = [name for name in sources if name in MEDIA_NAMES]
    if len(media) == 1 and targets[0] in DESCRIPTIONS:
        return [media[0], targets[0]]
    return list(dict.fromkeys([*sources, *targets, *(languages if len(languages) > 1 else [])]))


def resolve_media_path(directory: Path, field: str) -> Path:
    """Returns the path that a field of a list in `directory` names."""
    match = _MEDIA_FILE.fullmatch(field)
    name = (match[1] if match else field).replace("\\", "/")  # Windows path separators.
    return directory / os.path.expanduser(name)  # noqa: PTH111  (It accepts an unknown user.)


def _create_pairs(path: Path, rows: list[Row], report: ReadReport) -> list[Pair]:
    report.skipped[BLANK_ROWS] += sum(not any(fields) for _, fields in rows)
    rows = [row for row in rows if any(row.fields)]
    if not rows:
        raise ValueError(f"{path} has a header and no rows")
    if not any(fields[0] for _, fields in rows):
        raise ValueError(f"{path}: every source is empty")
    directory = path.absolute().parent
    if not _are_media_files(directory, [fields[0] for _, fields in rows]):
        return [Pair(*fields) for _, fields in rows]
    pairs = []
    for line_number, (source, target) in rows:
        media_path = resolve_media_path(directory, source)
        if not os.path.isfile(media_path):  # noqa: PTH113  (It accepts a name that is too long.)
            raise FileNotFoundError(f"{path}, line {line_number}: {media_path} is no file")
        pairs.append(Pair(media_path, target))
    return pairs


def _are_media_files(directory: Path, sources: list[str]) -> bool:
    """A text may end like a file name, and a list may have a file with an unknown extension.

    Each file is then required to exist, so a false positive raises an error instead of misparsing.
    """

    def exists(source: str) -> bool:
        return os.path.isfile(resolve_media_path(directory, source))  # noqa: PTH113

    sources = [source for source in sources if source]
    named = [source for source in sources[:1] + sources[-1:] if _MEDIA_FILE.fullmatch(source)]
    return len(named) == 2 or any(map(exists, named)) or all(map(exists, sources))


def _align_lines(*files: Lines) -> list[Row]:
    sources, targets = ([line.strip() for line in file.read_records()] for file in files)
    for lines in (sources, targets):
        while len(lines) > min(len(sources), len(targets)) and not lines[-1]:
            lines.pop()
    if len(sources) != len(targets):
        raise ValueError(
            f"{files[0].path} has {len(sources)} lines and {files[1].path} has {len(targets)}, but "
            "aligned files need one line each for every pair"
        )
    return [Row(n, list(pair)) for n, pair in enumerate(zip(sources, targets, strict=True), 1)]


def _read_rows(file: Lines, dialect: Dialect, columns: list[str], report: ReadReport) -> list[Row]:
    """Returns the source and the target of each row."""
    named = [normalize_column_name(column) for column in columns if not is_number(column)]

    def is_header(names: Collection[str]) -> bool:
        return all(name in names for name in named) if named else bool(find_pair_columns(names))

    text = file.read_text()
    lines = split_records(text)
    start = _find_first_pair(lines, dialect.delimiter or "\t")
    # Below the first pair, a row that resembles a header is a pair of short words.
    title_count = sum(bool(line.strip()) for line in lines[:start])
    max_title_lines = min(title_count, MAX_TITLE_LINES)
    if table := parse_table(file.path, text, dialect, is_header, report, max_title_lines):
        names = _choose_columns(table, columns)
        records = table.select_records(report)
        return [Row(x.line, [table.get_text(x, name) for name in names]) for x in records]

    delimiter = dialect.delimiter or "\t"
    if dialect.header is False and start == len(lines):
        delimiter = dialect.delimiter or find_delimiter(
            file.path, text.lstrip().split("\n")[0], "\t"
        )
        start = _find_first_pair(lines, delimiter)
    if named or start == len(lines):
        expected = " and ".join(named) or "source and target, no tabs, and no file of targets"
        raise ValueError(
            f"{file.path} has no header that names {expected}; pass {format_argument('columns')} "
            f"with the header's names, or {format_argument('header', False)} if there is none"
        )
    report.skipped[TITLE_LINES] += sum(bool(line.strip()) for line in lines[:start])
    rows = split_rows(file.path, lines, start, delimiter, dialect.quoting)
    while rows and not any(rows[-1].fields):
        rows.pop()
    if not rows:
        raise ValueError(f"{file.path} has only empty fields")
    if dialect.header is None:
        _check_not_header(file.path, rows[0])
    return _select_fields(file.path, rows, [int(column) for column in columns])


def _find_first_pair(lines: list[str], delimiter: str) -> int:
    """Returns the index of the line on which the first row with two fields starts."""
    for index, line in enumerate(lines):
        if sum(bool(field.strip()) for field in line.split(delimiter)) > 1:
            return index
        if line.startswith('"') and line.count('"') % 2:  # A field that has a line break.
            return index if any(delimiter in line for line in lines) else len(lines)
    return len(lines)


def _choose_columns(table: Table, columns: list[str]) -> list[str]:
    if columns:
        return [table.find_column("columns", column) for column in columns]
    names = find_pair_columns(table.names)
    if not names and table.delimiter and len(table.names) == 2:
        return table.names
    # The order of two languages identifies the source, but the keys of JSON have no order.
    if len(names) != 2 or (not table.delimiter and names[0] in LANGUAGES):
        raise ValueError(
            f"{table.path}: cannot tell which two of {format_names(table.names)} are the source "
            f"and the target; choose with {format_argument('columns')}"
        )
    return names


def _check_not_header(path: Path, row: Row) -> None:
    """Rejects a first row that has some of a header's conventional names, but not enough."""
    names = [field.casefold() for field in row.fields if field]
    are_codes = all(len(name) == 2 for name in names)
    known = [name for name in names if name in (*SOURCES, *TARGETS, *LANGUAGES)]
    is_qualified = any(re.match(r"(source|src|target|tgt)[_-]\w+$", name) for name in names)
    if is_qualified or any(len(name) > 2 or are_codes for name in known):
        raise ValueError(
            f"{path}, line {row.line_number}: {format_value(row.fields)} may be a header or a "
            f"pair; pass {format_argument('header', True)} or {format_argument('header', False)}"
        )


def _select_fields(path: Path, rows: list[Row], numbers: list[int]) -> list[Row]:
    """Returns two columns of rows that have no header."""
    nonempty_rows = [row for row in rows if any(row.fields)]
    width = max(2, _count_fields(nonempty_rows[0]))
    for row in nonempty_rows:
        # A delimiter within a text would shift the fields after it.
        is_short = len(row.fields) < max(numbers or [width]) and row is not nonempty_rows[0]
        if _count_fields(row) > len(nonempty_rows[0].fields) or is_short:
            raise ValueError(
                f"{path}, line {row.line_number}: {len(row.fields)} cells, where line "
                f"{nonempty_rows[0].line_number} has {len(nonempty_rows[0].fields)}"
            )
    if not numbers and width > 2:
        for index in (0, 1):
            if _is_metadata([fields[index] for _, fields in nonempty_rows[1:] or nonempty_rows]):
                raise ValueError(
                    f"{path} numbers its rows, or has other metadata in column {index + 1}; choose "
                    f"two of its {width} columns with {format_argument('columns')}, as in 2,3"
                )
    numbers = numbers or [1, 2]
    if not all(1 <= number <= len(nonempty_rows[0].fields) for number in numbers):
        raise ValueError(
            f"{path} has the columns 1 to {len(nonempty_rows[0].fields)}, and "
            f"{format_argument('columns')} is {numbers}"
        )
    return [
        Row(line_number, [fields[number - 1] for number in numbers] if any(fields) else [])
        for line_number, fields in rows
    ]


def _count_fields(row: Row) -> int:
    """Returns the field count, excluding trailing empty fields."""
    return max(index for index, field in enumerate(row.fields, start=1) if field)


def _is_metadata(fields: list[str]) -> bool:
    """Whether a column holds identifiers, scores or one language code."""
    if any(map(_MEDIA_FILE.fullmatch, fields[:1])):
        return False
    if (
        len(fields) > 1
        and len(set(fields)) == 1
        and re.fullmatch(r"[a-z]{2,3}([_-]\w+)?", fields[0])
    ):
        return True
    return all(x.isascii() and " " not in x and re.search(r"\d", x) for x in fields if x)
