"""The signatures of a `SpeechRecognizer`."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_nlm.preprocessing.features import MAX_AUDIO_BATCH_STEPS
from tf_nlm.serving.bucketing import map_length_buckets
from tf_nlm.serving.signatures.audio import MAX_EXPORT_AUDIO_SECONDS, decode_audio_batch
from tf_nlm.serving.signatures.base import ExportOptions, Methods, TaskSignatures
from tf_nlm.serving.status import Outputs, attach_status

if TYPE_CHECKING:
    from tf_nlm.tasks import SpeechRecognizer


class SpeechRecognizerSignatures(TaskSignatures):
    supports_generation = True

    def __init__(self, model: "SpeechRecognizer", options: ExportOptions) -> None:
        config = model.create_generation_config(**options.generation_options)
        super().__init__(model, options)
        self._config = config

    def get_methods(self) -> Methods:
        return {"serving_default": self._transcribe}

    def _transcribe(self, audio: Any) -> Outputs:
        collate, lengths, status = decode_audio_batch(
            self.model.network, audio, MAX_EXPORT_AUDIO_SECONDS
        )

        def transcribe(indices: Any) -> Any:
            tokens = self.model.decode(*collate(indices), self._config)
            return self.tokenizer.decode(tf.ragged.boolean_mask(tokens, tokens >= 0))

        return attach_status(
            status, text=map_length_buckets(transcribe, lengths, max_tokens=MAX_AUDIO_BATCH_STEPS)
        )
