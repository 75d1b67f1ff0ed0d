"""The signatures of a `TriggerWordDetector`."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.media import read_wav
from tf_nlm.serving.signatures.audio import MAX_EXPORT_AUDIO_SECONDS, STATUS_SPEC
from tf_nlm.serving.signatures.base import Methods, TaskSignatures
from tf_nlm.serving.status import STATUS_OK, Outputs


class TriggerWordSignatures(TaskSignatures):
    def get_methods(self) -> Methods:
        return {"serving_default": self._detect}

    def _detect(self, audio: Any) -> Outputs:
        model = self.model

        def detect_times(data: Any) -> tuple[Any, Any]:
            samples, sample_rate, status = read_wav(data, MAX_EXPORT_AUDIO_SECONDS)
            features = model.network.features(samples, sample_rate)
            is_onset, _ = model.detect_onsets(features, model.threshold, *model.initial_state())
            steps = tf.where(is_onset & (status == STATUS_OK))[:, 0] + 1
            return tf.cast(steps, tf.float32) * model.network.step_seconds, status

        spec = tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)
        times, status = tf.map_fn(detect_times, audio, fn_output_signature=(spec, STATUS_SPEC))
        return self.pad_results(status, "detections", times=times)
