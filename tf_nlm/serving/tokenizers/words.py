"""The word-level tokenizers, in core ops."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.base import (
    GraphTokenizer,
    apply_rules,
    create_lookup_table,
    join_tokens,
)
from tf_nlm.text.spelling_tokenizer import CHARACTER_PAD_ID, WORD_END, WORD_START, SpellingTokenizer
from tf_nlm.text.word_tokenizer import WordTokenizer


class WordGraph(GraphTokenizer):
    def __init__(self, tokenizer: WordTokenizer) -> None:
        super().__init__(tokenizer)
        self._rules = tokenizer.rules
        self._unk_id = tokenizer.unk_id
        self.vocabulary = tf.constant(tokenizer.vocabulary)
        self.table = create_lookup_table(tokenizer.word_ids, tf.string, default=-1)

    def split(self, texts: Any) -> Any:
        return self._split_normalized(self.normalize_text(texts))

    def _split_normalized(self, texts: Any) -> Any:
        return tf.strings.split(apply_rules(self._rules.split, texts))

    def encode_without_special_tokens(self, texts: Any) -> Any:
        words = self.split(texts)
        return words.with_values(self._look_up_ids(words.values))

    def words(self, texts: Any) -> Any:
        return self._locate_words(texts, self._find_words)

    def _find_words(self, texts: Any) -> Any:
        # The concatenated words equal the non-whitespace characters of the text.
        words = self._split_normalized(texts)
        characters = tf.strings.unicode_split(texts, "UTF-8")
        is_space = tf.strings.regex_full_match(characters.values, f"[{self._rules.space}]")
        positions = tf.boolean_mask(tf.ragged.range(characters.row_lengths()).values, ~is_space)
        lengths = tf.strings.length(words.values, unit="UTF8_CHAR")
        starts = tf.gather(positions, tf.cumsum(lengths, exclusive=True))
        token_indices = tf.ragged.range(words.row_lengths()).values
        fields = token_indices, starts, starts + tf.cast(lengths, tf.int64)
        return words.with_values(tf.cast(tf.stack(fields, 1), tf.int32))

    def decode(self, ids: Any) -> Any:
        return apply_rules(self._rules.join, join_tokens(self.vocabulary, ids, " "))

    def _look_up_ids(self, words: Any) -> Any:
        ids = self.table.lookup(words)
        if self._rules.fallback_rules:
            ids = tf.where(
                ids >= 0, ids, self.table.lookup(apply_rules(self._rules.fallback_rules, words))
            )
        return tf.where(ids >= 0, ids, self._unk_id)


class SpellingGraph(WordGraph):
    def __init__(self, tokenizer: SpellingTokenizer) -> None:
        super().__init__(tokenizer)
        self._max_word_bytes = tokenizer.max_characters - 2

    def _split_normalized(self, texts: Any) -> Any:
        chunks = tf.strings.split(tf.strings.regex_replace(texts, f"[{self._rules.space}]+", " "))
        is_known = self.table.lookup(chunks.values) >= 0
        separated = tf.where(is_known, chunks.values, apply_rules(self._rules.split, chunks.values))
        return chunks.with_values(tf.strings.split(separated)).merge_dims(1, 2)

    def encode_for_encoder(self, texts: Any) -> Any:
        words = self.split(texts)
        truncated = tf.strings.substr(words.values, 0, self._max_word_bytes)
        positions = tf.range(self._max_word_bytes + 1)
        lengths = tf.strings.length(truncated)[:, None]
        codes = tf.io.decode_raw(truncated, tf.uint8, fixed_length=self._max_word_bytes + 1)
        padding = tf.where(positions == lengths, WORD_END, CHARACTER_PAD_ID)
        byte_ids = tf.where(positions < lengths, tf.cast(codes, tf.int32), padding)
        character_ids = tf.pad(byte_ids, [[0, 0], [1, 0]], constant_values=WORD_START)
        word_ids = self._look_up_ids(words.values)
        return words.with_values(tf.concat([word_ids[:, None], character_ids], 1))
