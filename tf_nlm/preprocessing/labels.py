"""Class labels: their Python types, their indices, and values that are not classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tf_nlm.common.validation import create_unknown_name_error

Label = str | int
"""A `bool` is an `int`, and keeps its type."""

MAX_NUMERIC_CLASSES = 100
"""Above this many distinct numeric labels, mostly unique, they are taken as regression scores."""
MULTI_LABEL = "multi-label classification is not supported"
REGRESSION = "regression is not supported"

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_LIST = re.compile(r"\[[^][]*[,'\"\d][^][]*\]|\d+(\s*[,;| ]\s*\d+)+")


def standardize_label(label: Any) -> Label:
    """Returns `label` as a Python string, integer or Boolean.

    >>> standardize_label(np.float32(1)), standardize_label(np.True_)
    (1, True)

    Raises:
        ValueError: If `label` is a list or a fractional number.
    """
    if isinstance(label, set) or np.ndim(label):
        raise ValueError(f"a label must be one class: {MULTI_LABEL}. Received: {label!r:.60}")
    value = np.asarray(label).item()
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str | int):
        cause = f": {REGRESSION}" if isinstance(value, float) and np.isfinite(value) else ""
        raise ValueError(f"a label must be a string or an integer{cause}. Received: {value!r:.60}")
    return value


class LabelIndex:
    """Maps a label to its class index.

    It matches by name in any letter case, then by value (`1`, `1.0` or `True`). If no label is
    numeric, a number is taken as an index.
    """

    def __init__(self, labels: Sequence[Label]) -> None:
        self._names = [str(label) for label in labels]
        self._by_name = {name.casefold(): index for index, name in enumerate(self._names)}
        self._by_name |= {name: index for index, name in enumerate(self._names)}
        values = map(_parse_number, self._names)
        self._by_value = {value: index for index, value in enumerate(values) if value is not None}
        self._by_value = self._by_value or {index: index for index in range(len(labels))}

    def find(self, label: Any) -> int:
        """Returns the index of `label`, or raises a `ValueError` that suggests the nearest."""
        name = str(label)
        if name not in self._by_name:
            name = str(standardize_label(label))
        for candidate in (name, name.casefold()):
            if candidate in self._by_name:
                return self._by_name[candidate]
        if (value := _parse_number(name)) in self._by_value:
            return self._by_value[value]
        raise create_unknown_name_error("label", name, self._names)


def check_are_classes(counts: Counter[str]) -> None:
    """Raises a `ValueError` if a file's labels, counted in `counts`, look like scores or lists."""
    if example := _find_score(counts):
        cause = f"is a score, and {REGRESSION}"
    elif example := _find_list(counts):
        cause = f"is a list of labels, and {MULTI_LABEL}"
    else:
        return
    raise ValueError(
        f"the label {example!r:.60} {cause}. If each such value is one class, list all classes: "
        """--set 'task.labels=["A", "B"]'"""
    )


def _parse_number(name: str) -> float | None:
    if _NUMBER.fullmatch(name):
        return float(name)
    return {"false": 0.0, "true": 1.0}.get(name.casefold())


def _find_score(counts: Counter[str]) -> str | None:
    if not all(_NUMBER.fullmatch(name) or _DECIMAL_COMMA.fullmatch(name) for name in counts):
        return None
    if len(counts) > max(MAX_NUMERIC_CLASSES, counts.total() // 2):
        return min(counts)
    return next((x for x in counts if _NUMBER.fullmatch(x) and not float(x).is_integer()), None)


def _find_list(names: Collection[str]) -> str | None:
    parts = {
        name: {part.strip() for part in re.split("[,;|]", name)}
        for name in names
        if not _GROUPED_INTEGER.fullmatch(name)
    }
    part_counts = Counter(part for label_parts in parts.values() for part in label_parts)
    for name, label_parts in parts.items():
        # "Paris, France" is one class, unless its parts occur as labels or in other combinations.
        is_combination = len(label_parts) > 1 and (
            any(part in names for part in label_parts)
            or all(part_counts[part] > 1 for part in label_parts)
        )
        if is_combination or _LIST.fullmatch(name):
            return name
    return None
