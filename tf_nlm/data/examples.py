"""Example types: labeled texts, tagged sentences, and source-target pairs."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

OUTSIDE_TAG = "O"
START_PREFIXES, END_PREFIXES = ("B", "S", "U", ""), ("E", "L", "S", "U", "")
"""The prefixes of tags that always start an entity, and of those that always end one."""
UNTYPED_LABEL = "ENTITY"
"""The label of the entities that bare `B` and `I` tags mark."""
# Maps each tag letter to its canonical prefix. `M`, for middle, is BMES's name for `I`.
_PREFIXES = {letter: letter for letter in "BIELSU"} | {"M": "I"}


class Labelled(NamedTuple):
    """A text, or a pair of texts, and its label."""

    text: str | tuple[str, str]
    label: str


class Tagged(NamedTuple):
    """A sentence's words, and a tag for each."""

    words: list[str]
    tags: list[str]


class Sound(NamedTuple):
    """An audio signal in memory.

    Attributes:
        samples: `[time]` or `[time, channels]`: floats from -1 to 1, or integers scaled to the
            range of their type.
        rate: The sample rate in hertz.
    """

    samples: Any
    rate: int


class Pair(NamedTuple):
    """A text and its translation, an image and its caption, or audio and its transcript."""

    source: str | Path | Sound
    target: str


class Entity(NamedTuple):
    """A labeled span. `text` is the slice `[start:end]` of the tagged text."""

    text: str
    label: str
    start: int
    end: int


def matches_keyword(transcript: str, word: str) -> bool:
    """Returns whether `transcript` equals `word`, ignoring case, spacing and punctuation.

    >>> matches_keyword("Hey  Marvin!", "hey marvin"), matches_keyword("seventy", "seven")
    (True, False)
    """
    transcript, word = (unicodedata.normalize("NFC", text) for text in (transcript, word))
    return re.findall(r"\w+", transcript.casefold()) == re.findall(r"\w+", word.casefold())


def split_tag(tag: str) -> tuple[str, str]:
    """Returns the prefix and the label. A tag without a prefix, such as `NOUN`, is a label.

    >>> [split_tag(tag) for tag in ("B-PER", "i-org", "M-LOC", "O", "NOUN")]
    [('B', 'PER'), ('I', 'org'), ('I', 'LOC'), ('', ''), ('', 'NOUN')]
    """
    if tag.upper() == OUTSIDE_TAG:
        return "", ""
    if len(tag) > 2 and tag[0].upper() in _PREFIXES and tag[1] in "-_":
        return _PREFIXES[tag[0].upper()], tag[2:]
    return "", tag


def split_tags(tags: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns `split_tag` of each distinct tag, also in the suffix scheme and the bare scheme.

    Only the whole tag set identifies those two: alone, `I` may be a part of speech, and `Size-L` a
    label.

    >>> split_tags(["PER-B", "PER-I"]), split_tags(["B", "O"])
    ({'PER-B': ('B', 'PER'), 'PER-I': ('I', 'PER')}, {'B': ('B', 'ENTITY'), 'O': ('', '')})
    >>> split_tags(["I", "N"])
    {'I': ('', 'I'), 'N': ('', 'N')}
    """
    parts = {tag: split_tag(tag) for tag in dict.fromkeys(tags)}
    entity_tags = [tag for tag, (_, label) in parts.items() if label]
    if all(parts[tag][0] for tag in entity_tags):
        return parts
    letters = {tag.upper() for tag in entity_tags}
    if letters <= _PREFIXES.keys() and letters & {"B", "I"}:
        return parts | {tag: (_PREFIXES[tag.upper()], UNTYPED_LABEL) for tag in entity_tags}
    suffixed = {
        tag: (_PREFIXES[tag[-1].upper()], tag[:-2])
        for tag in entity_tags
        if len(tag) > 2 and tag[-1].upper() in _PREFIXES and tag[-2] in "-_"
    }
    suffixes = {tag[-1].upper() for tag in suffixed}
    has_scheme_suffixes = suffixes & {"B", "I"} or suffixes <= {"S", "U"}
    is_complete = len(suffixed) == len(entity_tags) and has_scheme_suffixes
    values = set(suffixed.values())
    has_sequence = any(prefix == "B" and ("I", label) in values for prefix, label in values)
    return parts | suffixed if is_complete or has_sequence else parts


def join_tag(prefix: str, label: str) -> str:
    """The inverse of `split_tag`."""
    return f"{prefix}-{label}" if prefix else label or OUTSIDE_TAG


def unzip_examples(examples: Iterable[Any]) -> list[Any]:
    """Returns one sequence for each field of the examples, such as their texts and their labels."""
    return list(zip(*examples, strict=True)) or [(), ()]


def iterate_texts(examples: Iterable[Any]) -> Iterator[str]:
    """Yields the texts on which a task's tokenizer is trained. For a `Pair`, that is the target."""
    for example in examples:
        if isinstance(example, Tagged):
            yield " ".join(example.words)
        elif isinstance(example, Pair):
            yield example.target
        else:
            texts = example if isinstance(example, str) else example[0]
            yield from [texts] if isinstance(texts, str) else texts
