"""Audio feature extraction and augmentation."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.ops.tensors import Tensor

FRAMES_PER_SECOND, WINDOWS_PER_SECOND = 100, 40
MIN_FREQUENCY, FREQUENCY_STEP = 60.0, 31.25
POWER_FLOOR = 1e-10
"""Added to each band's power. Approximately the power of white noise at -80 dBFS."""


def get_frame_offset(frame: Tensor, rate: Tensor) -> Tensor:
    """Returns the index of the first sample of `frame`, computed without integer overflow.

    >>> get_frame_offset(3, 22_050)
    661
    """
    seconds, remainder = frame // FRAMES_PER_SECOND, frame % FRAMES_PER_SECOND
    return seconds * rate + remainder * rate // FRAMES_PER_SECOND


@keras.saving.register_keras_serializable("tf_nlm")
class LogMel(keras.layers.Layer):
    """Computes the log mel spectrogram with a 25 ms Hann window and a 10 ms hop.

    The call maps `samples [time]` at any sample `rate` to `[frames, num_bands]`. The Fourier
    transform is evaluated at fixed frequencies in hertz, so no resampling is needed. For streamed
    audio, `first_frame` is the index of the frame at which `samples` starts.

    Args:
        num_bands: The number of mel bands.
        top_frequency: The upper edge of the last band, in hertz.

    Raises:
        ValueError: If `top_frequency` is outside [1000, 24000].

    >>> tuple(LogMel()(np.zeros(8000, "float32"), rate=8000).shape)
    (98, 40)
    """

    def __init__(self, num_bands: int = 40, top_frequency: float = 7600, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        if not 1000 <= top_frequency <= 24_000:
            raise ValueError(f"top_frequency must lie in [1000, 24000]. Received: {top_frequency}")
        self.frequencies = np.arange(0, top_frequency, FREQUENCY_STEP, dtype=np.float32)
        self.bands = _create_mel_filterbank(self.frequencies, num_bands, top_frequency)

    def call(self, samples: Tensor, rate: Tensor, first_frame: Tensor = 0) -> Tensor:
        length = ops.shape(samples)[0]
        window_size = rate // WINDOWS_PER_SECOND
        frame_indices = ops.arange(length // (rate // FRAMES_PER_SECOND)) + first_frame
        starts = get_frame_offset(frame_indices, rate) - get_frame_offset(first_frame, rate)
        starts = starts[: ops.sum(ops.cast(starts + window_size <= length, "int32"))]
        frames = ops.take(samples, starts[:, None] + ops.arange(window_size))  # [frames, window]
        frames -= ops.mean(frames, axis=1, keepdims=True)  # Removes the DC offset.

        sample_rate, window_size = ops.cast(rate, "float32"), ops.cast(window_size, "float32")
        offsets = ops.arange(window_size, dtype="float32")
        frames *= (1 - ops.cos(2 * math.pi * offsets / window_size)) / window_size
        angles = (2 * math.pi / sample_rate) * offsets[:, None] * self.frequencies
        power = sum(ops.square(ops.matmul(frames, basis(angles))) for basis in (ops.cos, ops.sin))
        # Frequencies from the Nyquist frequency up would alias.
        power = ops.where(ops.less(2 * self.frequencies, sample_rate), power, 0.0)
        return ops.log(ops.matmul(power, self.bands) + POWER_FLOOR)


@keras.saving.register_keras_serializable("tf_nlm")
class SpecAugment(keras.layers.Layer):
    """Park et al. (2019): masks bands and time steps of `[batch, time, ..., bands]` in training.

    Args:
        band_share: The maximum fraction of the bands in each of an example's two frequency masks.
        time_share: The probability that a time step is masked.
    """

    def __init__(self, band_share: float = 0.0, time_share: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.band_share = band_share
        self.time_share = time_share
        self.seeds = keras.random.SeedGenerator()

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if not training:
            return x
        (batch, time, *_), bands = ops.shape(x), x.shape[-1]
        centers, widths = ops.unstack(keras.random.uniform((2, batch, 2, 1), seed=self.seeds), 2)
        distances = ops.abs(np.linspace(0, 1, bands, dtype=np.float32) - centers)
        band_mask = ops.all(2 * distances >= widths * self.band_share, axis=1)
        time_mask = keras.random.uniform((batch, time, 1), seed=self.seeds) >= self.time_share
        keep_mask = ops.logical_and(time_mask, band_mask[:, None])
        return ops.where(ops.reshape(keep_mask, (batch, time, *[1] * (x.ndim - 3), bands)), x, 0)


def _create_mel_filterbank(
    frequencies: NDArray[Any], num_bands: int, top_frequency: float
) -> NDArray[np.float32]:
    """Returns triangular filters `[frequencies, bands]`. Each peaks where its neighbors end."""
    mels, low, high = (
        np.log1p(np.divide(x, 700)) for x in (frequencies, MIN_FREQUENCY, top_frequency)
    )
    band_positions = (mels - low) / (high - low) * (num_bands + 1)
    distances = np.abs(band_positions[:, None] - np.arange(1, num_bands + 1))
    return np.asarray(np.maximum(1 - distances, 0), np.float32)
