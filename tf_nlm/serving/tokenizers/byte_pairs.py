"""GPT-2's tokenizer in core ops."""

import functools
from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.base import apply_rules, create_lookup_table, join_tokens
from tf_nlm.serving.tokenizers.code_points import encode_texts, get_segment_ids
from tf_nlm.serving.tokenizers.merges import MergeTable
from tf_nlm.serving.tokenizers.subwords import (
    Characters,
    CodePointClassifier,
    PreTokens,
    SubwordGraph,
    encode_code_points,
)
from tf_nlm.text.byte_pair_tokenizer import BytePairTokenizer
from tf_nlm.text.pretokenizers import Replace

# GPT-2's pattern runs on a class string, with one ASCII character per character of the text:
# `a` for a letter, `0` for a number, `.` for any other symbol, `~` for whitespace, `XYY` for a
# special token. The pattern's literal characters are unchanged.
_LITERAL_CHARACTERS = " 'stremvld"
_MARK_START_RULES = (
    # RE2 has no lookahead, so the whitespace immediately before a word is marked first.
    Replace(" ([^ ~X])", r"_\1"),
    Replace("~([^ ~X_])", r"^\1"),
    Replace(r"'(?:s|t|re|ve|m|ll|d)|_?[a-z]+|_?0+|_?['.]+|[ ~]+|\^|XY*", r"|\0"),
    Replace(r"\|.", "|"),
)


class BytePairGraph(SubwordGraph):
    def __init__(self, tokenizer: BytePairTokenizer) -> None:
        super().__init__(tokenizer)
        self.bytes = tf.constant(list(map(tokenizer.convert_token_to_bytes, tokenizer.vocabulary)))
        self.vocabulary = tf.constant([tokenizer.join([token]) for token in tokenizer.vocabulary])
        self.byte_ids = tf.constant(tokenizer.byte_ids)
        special_ids = {
            token: tokenizer.convert_token_to_id(token) for token in tokenizer.special_tokens
        }
        self.special_ids = create_lookup_table(special_ids, tf.string, default=-1)
        self.classifier = CodePointClassifier(
            functools.partial(_classify_character, tokenizer.backend.pre_tokenizer)
        )
        self.merges = MergeTable(tokenizer)

    def pretokenize(self, texts: Any) -> PreTokens:
        characters = self.decode_characters(texts)
        classes = tf.where(characters.is_special, ord("Y"), self.classifier(characters.codes))
        classes = tf.where(characters.starts_special, ord("X"), classes)
        class_strings = encode_texts(classes, characters.row_ids, texts)
        is_start = _concat_bytes(apply_rules(_MARK_START_RULES, class_strings)) == ord("|")
        piece_ids = get_segment_ids(is_start)
        ids, row_ids = self.merges.merge(*self._get_byte_ids(texts, characters, piece_ids))
        is_whitespace = (classes == ord(" ")) | (classes == ord("~"))
        return PreTokens(
            ids=tf.RaggedTensor.from_value_rowids(ids, tf.cast(row_ids, tf.int64), validate=False),
            row_ids=characters.row_ids[is_start],
            start=(characters.positions + tf.cast(classes == ord(" "), tf.int32))[is_start],
            end=tf.math.segment_max(characters.positions, piece_ids) + 1,
            is_word=tf.math.segment_min(tf.cast(is_whitespace, tf.int32), piece_ids) == 0,
        )

    def decode(self, ids: Any) -> Any:
        return tf.strings.unicode_transcode(
            join_tokens(self.bytes, ids, ""), "UTF-8", "UTF-8", "replace"
        )

    def _get_byte_ids(self, texts: Any, characters: Characters, piece_ids: Any) -> tuple[Any, Any]:
        """Returns the id of each byte or special token, and the index of its pre-token."""
        codes = _concat_bytes(texts)
        is_start = codes // 64 != 2  # The others are UTF-8 continuation bytes.
        character_indices = get_segment_ids(is_start)
        is_token = is_start & tf.gather(characters.starts_special, character_indices)
        tokens = encode_code_points(
            characters.codes[characters.is_special],
            characters.starts_special[characters.is_special],
        )
        ids = tf.tensor_scatter_nd_update(
            tf.gather(self.byte_ids, codes), tf.where(is_token), self.special_ids.lookup(tokens)
        )
        is_kept = is_token | ~tf.gather(characters.is_special, character_indices)
        return ids[is_kept], tf.gather(piece_ids, character_indices)[is_kept]


def _classify_character(pretokenizer: Any, character: str) -> int:
    if character in _LITERAL_CHARACTERS:
        return ord(character)
    matches = (
        symbol for symbol in "a.0" if len(pretokenizer.pre_tokenize_str(symbol + character)) == 1
    )
    return ord(next(matches, "~"))


def _concat_bytes(texts: Any) -> Any:
    codes = tf.io.decode_raw(tf.strings.reduce_join(texts), tf.uint8)
    return tf.cast(tf.reshape(codes, [-1]), tf.int32)
