"""Decodes a batch of WAV files into features, for the signatures that take audio."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_nlm.serving.bucketing import pad_rows
from tf_nlm.serving.media import read_wav

MAX_EXPORT_AUDIO_SECONDS = 600
STATUS_SPEC = tf.TensorSpec([], tf.string)


Collate = Callable[[Any], tuple[Any, Any]]
"""Maps row indices to a padded batch of sources and its padding mask."""


def decode_audio_batch(network: Any, audio: Any, max_seconds: int) -> tuple[Collate, Any, Any]:
    """Returns a function that collates features by row index, and each row's length and status."""

    def compute_features(data: Any) -> tuple[Any, Any]:
        samples, sample_rate, status = read_wav(data, max_seconds)
        return network.features(samples, sample_rate), status

    spec = tf.RaggedTensorSpec([None, network.feature_width], tf.float32, ragged_rank=0)
    features, status = tf.map_fn(compute_features, audio, fn_output_signature=(spec, STATUS_SPEC))
    # An empty batch loses its last axis, and padding needs at least one step to repeat.
    values = tf.pad(tf.reshape(features.values, [-1, network.feature_width]), [[0, 1], [0, 0]])
    starts, lengths = features.row_starts(), features.row_lengths()

    def collate(indices: Any) -> tuple[Any, Any]:
        return pad_rows(values, tf.gather(starts, indices), tf.gather(lengths, indices))

    return collate, lengths, status
