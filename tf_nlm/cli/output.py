"""Prints each result on one line, with terminal control characters escaped."""

import json
import re
from typing import Any

# Control characters other than the tab, Unicode's line separators, and undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_SHORT_ESCAPES = {"\n": "\\n", "\r": "\\r"}


def escape_controls(text: str) -> str:
    r"""Replaces control characters by their JSON escapes.

    >>> print(escape_controls("a\nb\x1b[0m"))
    a\nb\u001b[0m
    """
    return _CONTROL.sub(lambda x: _SHORT_ESCAPES.get(x[0], f"\\u{ord(x[0]):04x}"), text)


def print_line(value: object) -> None:
    print(escape_controls(str(value)))


def print_json(value: Any) -> None:
    print_line(json.dumps(value, ensure_ascii=False))
