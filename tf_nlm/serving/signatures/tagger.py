"""The signatures of a `Tagger`."""

from typing import Any

import tensorflow as tf

from tf_nlm.data.batches import MAX_BATCH_TOKENS
from tf_nlm.serving.bucketing import concat_length_buckets, pad_rows, restore_order
from tf_nlm.serving.signatures.base import Methods
from tf_nlm.serving.signatures.embedder import EmbedderSignatures
from tf_nlm.serving.status import Outputs
from tf_nlm.serving.windows import Windows


class TaggerSignatures(EmbedderSignatures):
    def get_methods(self) -> Methods:
        return {"serving_default": self._tag}

    def _tag(self, text: Any) -> Outputs:
        text, status = self.validate_text(text)
        windows = self.create_windows(text)
        words = self.tokenizer.words(text)
        truncated_lengths = tf.cast(windows.truncated_lengths, tf.int32)
        words = tf.ragged.boolean_mask(words, words[:, :, 0] < truncated_lengths[:, None])
        first_tokens, word_starts, word_ends = tf.unstack(words.values, 3, axis=1)
        first_tokens += tf.gather(
            tf.cumsum(truncated_lengths, exclusive=True), words.value_rowids()
        )
        word_logits = tf.gather(self._compute_token_logits(windows), first_tokens)
        label_ids, is_start, is_end = self._decode_tags(words.with_values(word_logits))

        def select_entities(values: Any, is_selected: Any) -> Any:
            return tf.ragged.boolean_mask(words.with_values(values), words.with_values(is_selected))

        return self.pad_results(
            status,
            "entities",
            labels=select_entities(tf.gather(self.model.tag_scheme.labels, label_ids), is_start),
            starts=select_entities(word_starts, is_start),
            ends=select_entities(word_ends, is_end),
        )

    def _compute_token_logits(self, windows: Windows) -> Any:
        """Returns `[tokens, labels]` for all texts, each token from the window that owns it."""
        owned_counts = windows.span.owned_end - windows.span.owned_start
        offsets = tf.cumsum(owned_counts, exclusive=True)
        owned_positions = windows.span.owned_start + windows.position_offsets

        def run_windows(indices: Any) -> tuple[Any, Any]:
            owned_indices = tf.ragged.range(tf.gather(owned_counts, indices))
            row_ids = owned_indices.value_rowids()
            window_indices = tf.gather(indices, row_ids)
            positions = tf.gather(owned_positions, window_indices) + owned_indices.values
            logits = tf.gather_nd(
                self.model.call(windows.collate(indices)), tf.stack([row_ids, positions], 1)
            )
            return tf.gather(offsets, window_indices) + owned_indices.values, logits

        return restore_order(*concat_length_buckets(run_windows, windows.lengths))

    def _decode_tags(self, logits: Any) -> Any:
        """Converts ragged logits `[texts, words, labels]` to flat entity boundaries."""
        tag_scheme = self.model.tag_scheme
        starts, lengths = logits.row_starts(), logits.row_lengths()
        values = tf.pad(logits.values, [[0, 1], [0, 0]])  # Padding, in case no text has a word.

        def decode(indices: Any) -> tuple[Any, Any]:
            row_starts, row_lengths = tf.gather(starts, indices), tf.gather(lengths, indices)
            padded, is_word = pad_rows(values, row_starts, row_lengths)
            boundaries = tag_scheme.find_boundaries(tag_scheme.decode(padded, is_word))
            word_indices = tf.ragged.range(row_starts, row_starts + row_lengths).values
            return word_indices, [field[is_word] for field in boundaries]

        return restore_order(*concat_length_buckets(decode, lengths, max_tokens=MAX_BATCH_TOKENS))
