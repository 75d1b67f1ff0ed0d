"""Unicode normalization form C, with offsets into the original text."""

import functools
import re
import unicodedata
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

CODE_POINT_LIMIT = 0x30000
"""No character from this code point on has a decomposition, a combining class or a letter case."""
MIN_PRESORTED_MARKS = 32


def normalize_nfc(text: str) -> str:
    """Returns `text` in NFC, in about linear time.

    >>> normalize_nfc("Bru\\u0308cke") == "Br\\u00fccke"
    True
    """
    if unicodedata.is_normalized("NFC", text):
        return text
    # `unicodedata` orders combining marks by insertion sort, which is quadratic on a long run.
    return unicodedata.normalize("NFC", _compile_mark_run_pattern().sub(_sort_marks, text))


class Normalizer:
    """NFC, except for the characters that a vocabulary contains in decomposed form only.

    Canonically equivalent texts always give the same result.

    Args:
        known_characters: The characters of a vocabulary that may have been trained on decomposed
            text. A composed character that is not among them, and whose marks are, is decomposed.
    """

    def __init__(self, known_characters: Collection[str] = ()) -> None:
        self._known_characters = known_characters

    @functools.cached_property
    def decompositions(self) -> dict[str, str]:
        """The replacements that follow NFC."""
        known_characters = self._known_characters
        return {
            character: parts
            for character, parts in get_decompositions().items()
            if character not in known_characters
            and all(part in known_characters for part in parts[1:])
            and unicodedata.is_normalized("NFC", character)
        }

    @functools.cached_property
    def _translation_table(self) -> dict[int, str]:
        return {ord(character): parts for character, parts in self.decompositions.items()}

    def __call__(self, text: str) -> str:
        if text.isascii():
            return text
        text = normalize_nfc(text)
        return text.translate(self._translation_table) if self.decompositions else text


def align_characters(original: str, normalized: str) -> tuple[list[int], list[int]]:
    """Returns the start and end offsets in `original` of each character of `normalized`.

    Both texts have the same clusters. Within one, characters are aligned from its end, so that the
    first character covers the marks that were composed into it.
    """
    original_bounds, bounds = _find_cluster_bounds(original), _find_cluster_bounds(normalized)
    clusters = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    cluster_starts, cluster_ends = original_bounds[clusters], original_bounds[clusters + 1]
    indices = np.arange(len(normalized))
    is_first = indices == bounds[clusters]
    sources = cluster_ends - (bounds[clusters + 1] - indices)
    sources = np.minimum(np.maximum(sources, cluster_starts + ~is_first), cluster_ends - 1)
    return np.where(is_first, cluster_starts, sources).tolist(), (sources + 1).tolist()


@functools.cache
def get_decompositions() -> dict[str, str]:
    """Returns the NFD of every character that has a canonical decomposition."""
    return {
        character: unicodedata.normalize("NFD", character)
        for character in map(chr, range(CODE_POINT_LIMIT))
        if not unicodedata.is_normalized("NFD", character)
    }


@functools.cache
def get_combining_classes() -> dict[str, int]:
    """Returns the canonical combining classes other than 0."""
    marks = filter(unicodedata.combining, map(chr, range(CODE_POINT_LIMIT)))
    return {mark: unicodedata.combining(mark) for mark in marks}


@functools.cache
def get_continuation_characters() -> frozenset[str]:
    """Returns the characters that normalization may reorder or join to what precedes them.

    Any other character starts a cluster, which is normalized independently of its neighbors.
    """
    decompositions = get_decompositions()
    characters = {part for parts in decompositions.values() for part in parts[1:]}
    characters |= get_combining_classes().keys()
    return frozenset(characters | {x for x in decompositions if decompositions[x][0] in characters})


def create_character_class(characters: Iterable[str]) -> str:
    """Returns a pattern, for `re` and RE2, that matches any of these non-ASCII characters."""
    codes = np.unique(list(map(ord, characters)))
    ranges = np.split(codes, np.flatnonzero(np.diff(codes) > 1) + 1)
    return "[" + "".join(f"{chr(run[0])}-{chr(run[-1])}" for run in ranges) + "]"


def _find_cluster_bounds(text: str) -> NDArray[np.int64]:
    continuations = get_continuation_characters()
    starts = [index for index, x in enumerate(text) if index == 0 or x not in continuations]
    return np.array([*starts, len(text)], np.int64)


@functools.cache
def _compile_mark_run_pattern() -> re.Pattern[str]:
    classes = get_combining_classes()
    composed_marks = [x for x, parts in get_decompositions().items() if parts[0] in classes]
    mark = create_character_class([*classes, *composed_marks])
    return re.compile(f"{mark}{{{MIN_PRESORTED_MARKS},}}")


def _sort_marks(match: re.Match[str]) -> str:
    marks = "".join(unicodedata.normalize("NFD", mark) for mark in match[0])
    return "".join(sorted(marks, key=unicodedata.combining))
