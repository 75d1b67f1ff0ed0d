"""Converts entities given as character offsets to tags."""

import re
from typing import Any

from tf_nlm.data.examples import OUTSIDE_TAG, Tagged
from tf_nlm.data.formats.report import format_value


def tag_spans(text: str, spans: list[Any]) -> Tagged:
    """Splits `text` at whitespace and at the ends of each span, and tags the words in IOB2.

    >>> tag_spans("To New York.", [[3, 11, "LOC"]])
    Tagged(words=['To', 'New', 'York', '.'], tags=['O', 'B-LOC', 'I-LOC', 'O'])

    Raises:
        ValueError: If a span is malformed, lies outside `text` or overlaps another.
    """
    words: list[str] = []
    tags: list[str] = []
    offset = 0
    for start, end, label in sorted({_parse_span(text, span) for span in spans}):
        if start < offset:
            raise ValueError(f"the span [{start}, {end}] overlaps another, and a word has one tag")
        outside, inside = text[offset:start].split(), text[start:end].split()
        words += outside + inside
        tags += [OUTSIDE_TAG] * len(outside) + [f"B-{label}"] + [f"I-{label}"] * (len(inside) - 1)
        offset = end
    outside = text[offset:].split()
    return Tagged(words + outside, tags + [OUTSIDE_TAG] * len(outside))


def _parse_span(text: str, span: Any) -> tuple[int, int, str]:
    """Accepts the forms of doccano, spaCy, Prodigy and Label Studio."""
    match span:
        case (
            [int(start), int(end), str(label)]
            | {"start": int(start), "end": int(end), "label": str(label)}
            | {"start": int(start), "end": int(end), "labels": [str(label)]}
            | {"start_offset": int(start), "end_offset": int(end), "label": str(label)}
        ) if label.strip():
            pass
        case _:
            raise ValueError(f"a span must be [start, end, label], not {format_value(span)}")
    if not 0 <= start < end <= len(text) or not re.search(r"\S", text[start:end]):
        raise ValueError(
            f"the span [{start}, {end}] covers no word of {len(text)} characters of text"
        )
    # A tool that counts UTF-16 code units is off by one after each emoji.
    expected = span.get("text") if isinstance(span, dict) else None
    if isinstance(expected, str) and expected.split() != text[start:end].split():
        raise ValueError(
            f"the span [{start}, {end}] covers {format_value(text[start:end])}, and its text is "
            f"{format_value(expected)}"
        )
    return start, end, label.strip()
