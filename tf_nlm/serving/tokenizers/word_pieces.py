"""BERT's tokenizer in a graph: core ops find the words, and tensorflow-text splits them."""

import functools
from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.base import apply_rules, create_lookup_table, join_tokens
from tf_nlm.serving.tokenizers.code_points import (
    encode_texts,
    get_segment_ids,
    replace_codes,
    shift_right,
)
from tf_nlm.serving.tokenizers.subwords import (
    CODE_POINTS,
    PLACEHOLDER,
    Characters,
    CodePointClassifier,
    PreTokens,
    SubwordGraph,
    create_token_pattern,
    encode_code_points,
    match_tokens,
)
from tf_nlm.text.word_piece_tokenizer import (
    DETOKENIZATION_RULES,
    MAX_WORD_LENGTH,
    UNK_TOKEN,
    WordPieceTokenizer,
)

DROPPED, LETTER, SPACE, PUNCTUATION, PADDED = range(5)
"""Character classes. The normalizer puts a space on each side of a `PADDED` (Chinese) character."""


class WordPieceGraph(SubwordGraph):
    def __init__(self, tokenizer: WordPieceTokenizer) -> None:
        try:
            import tensorflow_text  # Slow to import, and nothing else needs it.
        except ModuleNotFoundError as error:
            raise ValueError(
                "exporting a WordPieceTokenizer requires tensorflow-text, which has no Windows "
                "wheel; export on Linux or macOS"
            ) from error

        super().__init__(tokenizer)
        self.vocabulary = tf.constant(tokenizer.vocabulary)
        normalize = functools.cache(tokenizer.backend.normalizer.normalize_str)
        split = tokenizer.backend.pre_tokenizer.pre_tokenize_str
        self.classes = CodePointClassifier(lambda x: _classify_character(normalize(x), split))
        forms = {x: normalize(x).strip(" ") for x in map(chr, CODE_POINTS)}
        self._replacements = {x: form for x, form in forms.items() if form not in ("", x)}
        # If several added tokens have the same normal form, the backend selects the id.
        added_ids = {
            normalize(x): tokenizer.encode_without_special_tokens(x)[0]
            for x in tokenizer.added_tokens
        }
        self._added_pattern = create_token_pattern(added_ids)
        special_ids = {
            token: tokenizer.convert_token_to_id(token) for token in tokenizer.special_tokens
        }
        self.whole_token_ids = create_lookup_table(special_ids | added_ids, tf.string, default=-1)
        pieces = self.vocabulary[: tokenizer.num_pieces]
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(pieces, tf.range(len(pieces), dtype=tf.int64)), -1
        )
        self._word_piece_tokenizer = tensorflow_text.WordpieceTokenizer(
            self.table,
            max_bytes_per_word=4 * MAX_WORD_LENGTH,
            token_out_type=tf.int32,
            unknown_token=UNK_TOKEN,
        )

    def pretokenize(self, texts: Any) -> PreTokens:
        original = self.decode_characters(texts)
        text, sources = self._normalize_characters(original)
        if self._added_pattern:
            text, sources = self._match_added_tokens(text, sources, texts)
        classes = tf.where(text.is_special, LETTER, self.classes(text.codes))
        continues = (classes == LETTER) & (shift_right(classes, SPACE) == LETTER)
        continues &= ~text.starts_special
        continues &= text.row_ids == shift_right(text.row_ids, -1)
        continues &= text.is_special == shift_right(text.is_special, False)
        text = Characters(*(x[classes != SPACE] for x in text))
        is_start = ~continues[classes != SPACE]
        word_ids = get_segment_ids(is_start)
        # An added token may start with whitespace, or consist of it.
        source_codes = tf.gather(original.codes, sources[classes != SPACE])
        is_visible = tf.cast(self.classes(source_codes) != SPACE, tf.int32)
        return PreTokens(
            ids=self._encode_words(
                encode_code_points(text.codes, is_start), text.is_special[is_start]
            ),
            row_ids=text.row_ids[is_start],
            start=(text.positions + tf.cast(source_codes == ord(" "), tf.int32))[is_start],
            end=tf.math.segment_max(text.positions, word_ids) + 1,
            is_word=tf.math.segment_max(is_visible, word_ids) > 0,
        )

    def decode(self, ids: Any) -> Any:
        return apply_rules(DETOKENIZATION_RULES, join_tokens(self.vocabulary, ids, " "))

    def _encode_words(self, words: Any, is_whole: Any) -> Any:
        is_short = tf.strings.length(words, unit="UTF8_CHAR") <= MAX_WORD_LENGTH
        ids = self._word_piece_tokenizer.tokenize(tf.where(is_short & ~is_whole, words, UNK_TOKEN))
        indices = ids.row_starts()[is_whole][:, None]
        whole_ids = self.whole_token_ids.lookup(words[is_whole])
        return ids.with_values(tf.tensor_scatter_nd_update(ids.values, indices, whole_ids))

    def _normalize_characters(self, text: Characters) -> tuple[Characters, Any]:
        """Returns the normalized characters, and for each the index of its source in `text`."""
        is_kept = text.is_special | (self.classes(text.codes) != DROPPED)
        (kept_indices,) = tf.unstack(tf.where(is_kept), 1, 1)
        codes = tf.gather(tf.where(text.is_special, ord(PLACEHOLDER), text.codes), kept_indices)
        codes, sources = replace_codes(self._replacements, codes)
        sources = tf.gather(kept_indices, sources)
        text = Characters(*(tf.gather(x, sources) for x in text))
        return text._replace(codes=tf.where(text.is_special, text.codes, codes)), sources

    def _match_added_tokens(
        self, text: Characters, sources: Any, texts: Any
    ) -> tuple[Characters, Any]:
        """Marks added tokens as special. Matching includes the spaces that normalization adds."""
        classes = tf.where(text.is_special, LETTER, self.classes(text.codes))
        copies = tf.ragged.range(tf.where(classes == PADDED, 3, 1))
        indices = copies.value_rowids()
        text = Characters(*(tf.gather(x, indices) for x in text))
        classes = tf.gather(classes, indices)
        is_space = (classes == SPACE) | ((classes == PADDED) & (copies.values != 1))
        codes = tf.where(is_space, ord(" "), text.codes)
        masked_codes = tf.where(text.is_special, ord(PLACEHOLDER), codes)
        masked = encode_texts(masked_codes, text.row_ids, texts)
        is_added, starts_added = match_tokens(self._added_pattern, masked)
        text = text._replace(
            codes=codes,
            is_special=text.is_special | is_added,
            starts_special=text.starts_special | starts_added,
        )
        return text, tf.gather(sources, indices)


def _classify_character(normal_form: str, split: Any) -> int:
    if not normal_form:
        return DROPPED
    if normal_form.strip(" ") not in ("", normal_form):
        return PADDED
    # Between two letters, a letter gives one word, a space two, and punctuation three.
    return len(split(f"a{normal_form}a"))
