"""The signatures of a `MaskedLanguageModel`."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.bucketing import map_length_buckets
from tf_nlm.serving.signatures.base import Methods
from tf_nlm.serving.signatures.embedder import EmbedderSignatures
from tf_nlm.serving.status import STATUS_OK, Outputs, attach_status
from tf_nlm.serving.windows import Windows
from tf_nlm.text.word_piece_tokenizer import MASK_TOKEN


class MaskedLanguageModelSignatures(EmbedderSignatures):
    sample_text = f"The company {MASK_TOKEN}."

    def get_methods(self) -> Methods:
        return {"serving_default": self._fill_mask, "embed": self._embed}

    def _fill_mask(self, text: Any) -> Outputs:
        text, status = self.validate_text(text)
        tokenizer = self.model.tokenizer
        ids = self.tokenizer.encode_for_encoder(text)
        windows = Windows(self._create_packer(), ids)
        token_indices = tf.ragged.range(ids.row_lengths())
        is_mask = (ids == tokenizer.mask_id) & (token_indices < windows.truncated_lengths[:, None])
        mask_indices = tf.ragged.boolean_mask(token_indices, is_mask)
        has_one_mask = mask_indices.row_lengths() == 1
        status = tf.where(
            has_one_mask | (status != STATUS_OK), status, f"needs exactly one {MASK_TOKEN}"
        )

        # Only the window that owns the mask runs. A text with an error runs its first window.
        mask_index = tf.where(has_one_mask, tf.reduce_sum(mask_indices, 1), 0)
        mask_index = tf.gather(mask_index, windows.text_indices)
        owned_end = tf.maximum(windows.span.owned_end, 1)
        mask_windows = tf.where(
            (windows.span.owned_start <= mask_index) & (mask_index < owned_end)
        )[:, 0]
        positions = tf.cast(mask_index + windows.position_offsets, tf.int32)

        def select_top_k(text_indices: Any) -> Any:
            indices = tf.gather(mask_windows, text_indices)
            inputs = windows.collate(indices)
            inputs["positions"] = tf.gather(positions, indices)[:, None]
            k = min(self.options.candidates, tokenizer.vocabulary_size)
            return tuple(tf.math.top_k(self.model.compute_token_probabilities(inputs)[:, 0], k))

        probabilities, top_ids = map_length_buckets(
            select_top_k, tf.gather(windows.lengths, mask_windows)
        )
        tokens = tf.gather(self.tokenizer.vocabulary, top_ids)
        return attach_status(status, tokens=tokens, probabilities=probabilities)
