"""The signatures of a `Classifier`."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.signatures.base import Methods
from tf_nlm.serving.signatures.embedder import EmbedderSignatures
from tf_nlm.serving.status import STATUS_OK, Outputs, attach_status
from tf_nlm.serving.windows import Windows


class ClassifierSignatures(EmbedderSignatures):
    def get_methods(self) -> Methods:
        return {"serving_default": self._classify, "pair": self._classify_pair}

    def _classify(self, text: Any) -> Outputs:
        text, status = self.validate_text(text)
        return self._compute_outputs(self.create_windows(text), status)

    def _classify_pair(self, text: Any, second: Any) -> Outputs:
        (text, status), (second, second_status) = map(self.validate_text, (text, second))
        status = tf.where(status == STATUS_OK, second_status, status)
        return self._compute_outputs(self.create_windows(text, second), status)

    def _compute_outputs(self, windows: Windows, status: Any) -> Outputs:
        logits = windows.average(self.model.call)
        labels = list(map(str, self.model.labels))
        if len(labels) == 1:
            return attach_status(status, logits=logits)
        label = tf.gather(labels, tf.argmax(logits, 1))
        return attach_status(
            status, label=label, probabilities=tf.nn.softmax(logits), logits=logits
        )
