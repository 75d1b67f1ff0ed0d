"""The base class of graph tokenizers, and the ops that they share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.code_points import replace_characters
from tf_nlm.serving.tokenizers.normalization import align_characters, normalize_nfc
from tf_nlm.text.normalization import CODE_POINT_LIMIT
from tf_nlm.text.pretokenizers import LowerCase, Replace, Rules
from tf_nlm.text.tokenizer import Tokenizer


class GraphTokenizer(tf.Module):
    """A tokenizer in graph ops. `texts` are vectors of valid UTF-8, and ids are ragged."""

    vocabulary: Any
    """The display form of each token, by id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._normalizer = tokenizer.normalizer

    def normalize_text(self, texts: Any) -> Any:
        """Returns `texts` after the tokenizer's Unicode normalization, if it has one."""
        if self._normalizer is None:
            return texts
        texts = normalize_nfc(texts)
        decompositions = self._normalizer.decompositions
        return replace_characters(decompositions, texts) if decompositions else texts

    def _locate_words(self, texts: Any, find_words: Callable[[Any], Any]) -> Any:
        """Calls `find_words` on the normalized texts, and returns offsets into `texts`."""
        if self._normalizer is None:
            return find_words(texts)
        normalized = self.normalize_text(texts)
        words = find_words(normalized)

        def align_words() -> Any:
            token_indices, word_starts, word_ends = tf.unstack(words.values, 3, axis=1)
            starts, ends = align_characters(texts, normalized)
            row_starts = tf.cast(tf.gather(starts.row_starts(), words.value_rowids()), tf.int32)
            word_starts = tf.gather(starts.values, row_starts + word_starts)
            word_ends = tf.gather(ends.values, row_starts + word_ends - 1)
            return tf.stack([token_indices, word_starts, word_ends], 1)

        is_unchanged = tf.reduce_all(normalized == texts)
        return words.with_values(tf.cond(is_unchanged, lambda: words.values, align_words))

    def encode_without_special_tokens(self, texts: Any) -> Any:
        """Returns the token ids of each text."""
        raise NotImplementedError

    def encode_for_encoder(self, texts: Any) -> Any:
        """Returns the ids of each text in an encoder's input format, without special tokens."""
        return self.encode_without_special_tokens(texts)

    def words(self, texts: Any) -> Any:
        """Returns ragged `[texts, words, 3]`: the fields of `tf_nlm.text.tokenizer.WordSpan`."""
        raise NotImplementedError

    def decode(self, ids: Any) -> Any:
        """Returns the text of each row of `ids`."""
        raise NotImplementedError


def create_lookup_table(mapping: Mapping[Any, int], key_type: Any, default: int) -> Any:
    keys = tf.constant(list(mapping), key_type)
    values = tf.constant([*mapping.values()], tf.int32)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def apply_rules(rules: Rules, texts: Any) -> Any:
    for rule in rules:
        if isinstance(rule, Replace):
            texts = tf.strings.regex_replace(texts, rule.pattern, rule.replacement)
        elif isinstance(rule, LowerCase):
            texts = tf.strings.lower(texts)
        else:  # TensorFlow's op for UTF-8 depends on the locale, and on its version of Unicode.
            texts = replace_characters(_get_lower_case_table(), texts)
    return texts


@functools.cache
def _get_lower_case_table() -> dict[str, str]:
    return {x: x.lower() for x in map(chr, range(CODE_POINT_LIMIT)) if x.lower() != x}


def join_tokens(vocabulary: Any, ids: Any, separator: str) -> Any:
    tokens = ids.with_values(tf.gather(vocabulary, ids.values))
    return tf.strings.reduce_join(tokens, 1, separator=separator)
