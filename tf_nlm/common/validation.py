"""Argument validation with consistent error messages."""

import difflib
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TypeVar


def create_unknown_name_error(
    description: str, name: str, valid_names: Iterable[str]
) -> ValueError:
    """Returns an error that suggests the closest valid name, or else lists all of them."""
    names = sorted(valid_names)
    matches = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(names)}"
    return ValueError(f"unknown {description} {name!r}; {hint}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_positive(**sizes: float) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")


def check_option_names(description: str, names: Iterable[str], valid_names: Sequence[str]) -> None:
    """Raises a `ValueError` that lists `valid_names` if one of `names` is not among them."""
    for name in names:
        if name not in valid_names:
            raise ValueError(
                f"unknown {description} {name!r}; the valid options are {', '.join(valid_names)}"
            )


AnyText = TypeVar("AnyText")


def validate_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"a text must be one string, not {type(text).__name__}")
    return text


def validate_text_list(texts: Iterable[AnyText]) -> Iterator[AnyText]:
    """Rejects a single string, which would otherwise be iterated by character."""
    if isinstance(texts, str | bytes | os.PathLike):
        raise TypeError(
            f"expected a list of strings, not {type(texts).__name__}: put one text in a list, and "
            "open a file with tf_nlm.data.read_lines"
        )
    return iter(texts)


def check_equal_lengths(examples: Sized, targets: Sized, target_name: str = "labels") -> None:
    example_name = "texts" if target_name == "labels" else "sources"
    if len(examples) != len(targets):
        raise ValueError(
            f"there are {len(examples)} {example_name}, but {target_name} for {len(targets)}"
        )
    if not len(examples):
        raise ValueError(f"there are no {example_name}")
