"""The recurrent audio encoder."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.audio import FRAMES_PER_SECOND, LogMel, SpecAugment
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.recurrent_stack import RecurrentStack
from tf_nlm.models.network import FeatureNetwork
from tf_nlm.ops.tensors import Tensor

LOG_POWER_MEAN, LOG_POWER_STDDEV = -14.0, 4.0
"""Constants, not per-clip statistics, so that a frame's features depend on no other frame."""
TRAILING_SILENCE_DIVISOR = 4
"""The silence after each clip, for outputs after its last word, is one second divided by this."""


@keras.saving.register_keras_serializable("tf_nlm")
class AudioRNN(FeatureNetwork):
    """Graves and Jaitly (2014), "Towards End-to-End Speech Recognition with Recurrent Neural
    Networks", on log-mel frames that are stacked to reduce the number of steps (Sak et al. 2015).

    Args:
        cell: A name in `tf_nlm.layers.CELLS`.
        width: The size of each layer in each direction.
        num_layers: The number of recurrent layers.
        bidirectional: Whether the layers also run backward. Streaming requires `False`.
        stride: The number of 10 ms frames per step.
        num_bands, top_frequency: See `tf_nlm.layers.LogMel`.
        dropout: The dropout rate of each recurrent layer's input.
        band_share, time_share: See `tf_nlm.layers.SpecAugment`.
    """

    modality = "audio"

    def __init__(
        self,
        cell: str = "lstm",
        width: int = 128,
        num_layers: int = 2,
        bidirectional: bool = True,
        stride: int = 3,
        num_bands: int = 40,
        top_frequency: float = 7600,
        dropout: float = 0.0,
        band_share: float = 0.0,
        time_share: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, num_layers=num_layers, stride=stride, num_bands=num_bands)
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.bidirectional = bidirectional
        self.stride = stride
        self.step_seconds = stride / FRAMES_PER_SECOND
        self.feature_width = stride * num_bands
        self.log_mel = LogMel(num_bands, top_frequency)
        self.augment = SpecAugment(band_share, time_share, dtype=policy)
        self.projection = Linear(width, "relu", dtype=policy)
        self.norm = LayerNorm(dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.stack = RecurrentStack(
            cell, [width] * num_layers, dropout, False, bidirectional=bidirectional, dtype=policy
        )

    def features(self, samples: Tensor, rate: Tensor) -> Tensor:
        """Computes the features of a complete audio clip.

        Args:
            samples: The waveform `[time]`.
            rate: The sample rate in hertz.

        Returns:
            The features `[steps, feature_width]`.
        """
        return self.compute_partial_features(
            ops.pad(samples, [(0, rate // TRAILING_SILENCE_DIVISOR)]), rate, 0
        )

    def compute_partial_features(
        self, samples: Tensor, rate: Tensor, first_frame: Tensor
    ) -> Tensor:
        """Returns the features of the complete steps in a chunk that starts at `first_frame`."""
        frames = self.log_mel(samples, rate=rate, first_frame=first_frame)
        frames = frames[: ops.shape(frames)[0] // self.stride * self.stride]
        return (ops.reshape(frames, (-1, self.feature_width)) - LOG_POWER_MEAN) / LOG_POWER_STDDEV

    def encode(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        return self(ids, None, padding_mask, training=training)[0]

    def call(
        self,
        features: Tensor,
        state: Sequence[Tensor] | None = None,
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Maps `[batch, steps, feature_width]` to the hidden states and the final state."""
        batch, steps, width = ops.shape(features)
        frames = ops.reshape(features, (batch, steps, self.stride, width // self.stride))
        x = ops.reshape(self.augment(frames, training=training), (batch, steps, width))
        x = self.dropout(self.norm(self.projection(x)), training=training)
        # In a unidirectional network, trailing padding does not affect earlier outputs.
        mask = padding_mask if self.bidirectional else None
        hidden, new_state = self.stack(x, state, mask=mask, training=training)
        return hidden, new_state
