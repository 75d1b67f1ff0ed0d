"""Records what a reader skipped or merged."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MAX_VALUE_LENGTH = 60
MAX_LISTED_VALUES = 12

BLANK_ROWS = "blank rows"
TITLE_LINES = "lines above the data"


@dataclass
class ReadReport:
    """What a reader changed in its input.

    Attributes:
        skipped: The count for each reason, such as `"rows with no label"`.
        merged: For each label that was replaced, the spelling that replaced it.
    """

    skipped: Counter[str] = field(default_factory=Counter)
    merged: dict[str, str] = field(default_factory=dict)

    def merge_spellings(self, labels: Iterable[str]) -> dict[str, str]:
        """Maps each label to the most frequent label that has the same `fold_label`."""
        counts = Counter(labels)
        canonical = {fold_label(label): label for label, _ in reversed(counts.most_common())}
        spellings = {label: canonical[fold_label(label)] for label in counts}
        self.merged |= {old: new for old, new in spellings.items() if old != new}
        return spellings

    def format_lines(self) -> list[str]:
        """Returns a line for the skipped rows and one for the merged labels, if there are any."""
        skipped = [f"{reason} ({count:,})" for reason, count in self.skipped.items() if count]
        merged = [
            f"{format_value(old)} into {format_value(new)}" for old, new in self.merged.items()
        ]
        sections = {"skipped": skipped, "merged labels": merged}
        return [f"{name}: {join_bounded(items)}" for name, items in sections.items() if items]

    def warn(self, source: object) -> None:
        """Emits one warning, at the reader's caller, unless the report is empty."""
        if lines := self.format_lines():
            warnings.warn(f"{source}: {'; '.join(lines)}", stacklevel=3)


def fold_label(label: str) -> str:
    """Returns a key that ignores letter case and Unicode composition."""
    return unicodedata.normalize("NFC", label.casefold())


def format_value(value: object, max_length: int = MAX_VALUE_LENGTH) -> str:
    r"""Returns a `repr` of bounded length, in which control characters are escaped.

    >>> print(format_value("a\nb"), format_value("abcdefgh", 5))
    'a\nb' 'abcd...
    """
    try:
        text = repr(value[:max_length] if isinstance(value, str | list) else value)
    except RecursionError:
        return f"a nested {type(value).__name__}"
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def join_bounded(items: Sequence[str], max_count: int = MAX_LISTED_VALUES) -> str:
    """Joins at most `max_count` items, and appends the number omitted.

    >>> join_bounded(["a", "b", "c"], 2)
    'a, b and 1 more'
    """
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix


def format_argument(name: str, value: object = None) -> str:
    """Names a reader's argument for both Python and the command line.

    >>> format_argument("tag_column"), format_argument("header", False)
    ('tag_column (--tag-column)', 'header=False (--header false)')
    """
    option = "--text-column" if name == "columns" else f"--{name.replace('_', '-')}"
    if value is None:
        return f"{name} ({option})"
    return f"{name}={value!r} ({option} {str(value).lower()})"
