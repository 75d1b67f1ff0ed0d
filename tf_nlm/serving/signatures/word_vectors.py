"""The signatures of word vectors. Each text is one word."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_nlm.serving.signatures.base import ExportOptions, Methods, Signatures
from tf_nlm.serving.status import STATUS_OK, Outputs, attach_status
from tf_nlm.serving.tokenizers.base import create_lookup_table
from tf_nlm.serving.tokenizers.normalization import normalize_nfc
from tf_nlm.vectors import WordVectors

UNKNOWN_WORD = "unknown word"


class WordVectorSignatures(Signatures):
    def __init__(self, vectors: WordVectors, options: ExportOptions) -> None:
        super().__init__(options)
        self.sample_text = vectors.words[0]
        self._candidate_count = min(options.candidates, len(vectors) - 1)
        self.vocabulary = tf.constant(vectors.words)
        self.word_ids = create_lookup_table(
            {word: index for index, word in enumerate(vectors)}, tf.string, default=-1
        )
        self.vectors = tf.Variable(vectors.vectors)
        norms = np.linalg.norm(vectors.vectors, axis=1)
        self.inverse_norms = tf.Variable(1 / np.where(norms > 0, norms, 1))

    def get_methods(self) -> Methods:
        return {"serving_default": self._find_most_similar, "embed": self._embed}

    def _embed(self, text: Any) -> Outputs:
        ids, status = self._look_up_ids(text)
        return attach_status(status, embedding=tf.gather(self.vectors.value(), ids))

    def _find_most_similar(self, text: Any) -> Outputs:
        ids, status = self._look_up_ids(text)
        # A gather on a variable enables copy-on-read. A gather on its value does not.
        matrix, inverse_norms = self.vectors.value(), self.inverse_norms.value()
        vectors = tf.gather(matrix, ids)
        unit_vectors = vectors * tf.gather(inverse_norms, ids)[:, None]
        cosines = tf.transpose(tf.matmul(matrix, unit_vectors, transpose_b=True)) * inverse_norms
        query_indices = tf.stack([tf.range(tf.size(ids)), ids], 1)
        cosines = tf.tensor_scatter_nd_update(
            cosines, query_indices, tf.fill(tf.shape(ids), -np.inf)
        )
        similarities, top_ids = tf.math.top_k(cosines, self._candidate_count)
        words = tf.gather(self.vocabulary, top_ids)
        return attach_status(status, embedding=vectors, words=words, similarities=similarities)

    def _look_up_ids(self, text: Any) -> tuple[Any, Any]:
        text, status = self.validate_text(text)
        ids = self.word_ids.lookup(text)
        ids = tf.where(ids >= 0, ids, self.word_ids.lookup(normalize_nfc(text)))
        status = tf.where((ids < 0) & (status == STATUS_OK), UNKNOWN_WORD, status)
        return tf.maximum(ids, 0), status
