"""The base class and shared ops of the two subword tokenizers in a graph.

Unicode character classes differ between libraries, so each character's class is queried from the
Python tokenizer at export, and stored in the graph.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_nlm.serving.tokenizers.base import GraphTokenizer
from tf_nlm.serving.tokenizers.code_points import get_segment_ids, group_by_row, shift_right
from tf_nlm.text.subword_tokenizer import SubwordTokenizer

# Omitted code points are unassigned or private-use, and take the class of the preceding one.
CODE_POINTS = [
    *range(0xD800),
    *range(0xE000, 0x34000),
    *range(0xE0000, 0xE0200),
    *(0xF0000, 0xFFFFE, 0x100000, 0x10FFFE),
]
_OPEN, _CLOSE = "\x01", "\x02"
PLACEHOLDER = "\x03"
"""Replaces a character that must not be part of a match."""


class Characters(NamedTuple):
    """The characters of all texts, concatenated. Each field has one element per character."""

    codes: Any
    row_ids: Any
    positions: Any
    is_special: Any
    starts_special: Any


class PreTokens(NamedTuple):
    """The pre-tokens of all texts, concatenated. Each field has one element per pre-token."""

    ids: Any  # Ragged.
    row_ids: Any
    start: Any
    end: Any
    is_word: Any


class SubwordGraph(GraphTokenizer):
    def __init__(self, tokenizer: SubwordTokenizer) -> None:
        super().__init__(tokenizer)
        self._special_pattern = create_token_pattern(tokenizer.special_tokens)

    def pretokenize(self, texts: Any) -> PreTokens:
        raise NotImplementedError

    def encode_without_special_tokens(self, texts: Any) -> Any:
        pretokens = self.pretokenize(self.normalize_text(texts))
        return group_by_row(pretokens.ids, pretokens.row_ids, texts).merge_dims(1, 2)

    def words(self, texts: Any) -> Any:
        return self._locate_words(texts, self._find_words)

    def _find_words(self, texts: Any) -> Any:
        pretokens = self.pretokenize(texts)
        start_offsets = tf.cast(pretokens.ids.row_starts(), tf.int32)
        row_starts = tf.math.segment_min(start_offsets, pretokens.row_ids)
        token_indices = start_offsets - tf.gather(row_starts, pretokens.row_ids)
        fields = tf.stack([token_indices, pretokens.start, pretokens.end], 1)
        return group_by_row(fields[pretokens.is_word], pretokens.row_ids[pretokens.is_word], texts)

    def decode_characters(self, texts: Any) -> Characters:
        codes = tf.strings.unicode_decode(texts, "UTF-8")
        is_special, starts_special = match_tokens(self._special_pattern, texts)
        return Characters(
            codes=codes.values,
            row_ids=tf.cast(codes.value_rowids(), tf.int32),
            positions=tf.cast(tf.ragged.range(codes.row_lengths()).values, tf.int32),
            is_special=is_special,
            starts_special=starts_special,
        )


def create_token_pattern(tokens: Iterable[str]) -> str:
    # A token precedes its own prefixes, so the longest matches, and RE2 merges common prefixes.
    return "|".join(map(re.escape, sorted(tokens, reverse=True)))


def match_tokens(pattern: str, texts: Any) -> tuple[Any, Any]:
    """Returns, for each character, whether it is in a match and whether it starts one."""
    unmarked = tf.strings.regex_replace(texts, f"[{_OPEN}{_CLOSE}]", PLACEHOLDER)
    marked = tf.strings.regex_replace(unmarked, pattern, f"{_OPEN}\\0{_CLOSE}")
    marks = tf.strings.unicode_decode(marked, "UTF-8").values
    is_open, is_close = marks == ord(_OPEN), marks == ord(_CLOSE)
    is_text = ~(is_open | is_close)
    is_in_match = get_segment_ids(is_open) > get_segment_ids(is_close)
    return is_in_match[is_text], shift_right(is_open, False)[is_text]


class CodePointClassifier(tf.Module):
    """Maps code points to class ids, stored with run-length encoding."""

    def __init__(self, classify: Callable[[str], int]) -> None:
        super().__init__()
        classes = np.array([classify(chr(code)) for code in CODE_POINTS], np.int32)
        changes = np.flatnonzero(np.diff(classes, prepend=-1))
        self.run_starts = tf.constant(np.take(CODE_POINTS, changes), tf.int32)
        self.classes = tf.constant(classes[changes])

    def __call__(self, codes: Any) -> Any:
        return tf.gather(self.classes, tf.searchsorted(self.run_starts, codes, side="right") - 1)


def encode_code_points(codes: Any, is_start: Any) -> Any:
    """Encodes `codes` as strings, starting a new one wherever `is_start` is true."""
    parts = tf.RaggedTensor.from_row_starts(codes, tf.where(is_start)[:, 0], validate=False)
    return tf.strings.unicode_encode(parts, "UTF-8")
