"""Reads audio and image files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.data.examples import Sound

Samples = NDArray[np.float32]
AudioInput = str | os.PathLike[str] | Sound

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4000, 384_000
BLOCK_SAMPLES = 2**19
MAX_PIXELS = 2**27
MAX_CHANNEL_COUNT = 64


def read_audio_blocks(sound: AudioInput) -> tuple[int, Iterator[Samples]]:
    """Returns the sample rate, and an iterator over blocks of mono samples."""
    if isinstance(sound, Sound):
        samples = np.asarray(sound.samples)
        _check_sample_shape(samples, "the sound")
        _check_integer_scale(samples)
        starts = range(0, len(samples), BLOCK_SAMPLES)
        blocks = (_scale_and_downmix(samples[start : start + BLOCK_SAMPLES]) for start in starts)
        return validate_sample_rate(sound.rate), blocks
    rates_and_blocks = _read_blocks(_validate_file_path(sound))
    sample_rate, _ = next(rates_and_blocks)
    return sample_rate, (block for _, block in rates_and_blocks)


def _read_blocks(path: Path) -> Iterator[tuple[int, Samples]]:
    """Yields `(sample_rate, block)` pairs, starting with an empty block once the file is open."""
    from soundfile import LibsndfileError

    from tf_nlm.data.audio.stream import AudioFileError
    from tf_nlm.data.audio.streams import open_streams

    sample_rate = None
    try:
        for file in open_streams(path):
            if sample_rate is None:
                sample_rate = validate_sample_rate(file.samplerate, path)
                yield sample_rate, np.empty(0, np.float32)
            elif file.samplerate != sample_rate:
                raise AudioFileError(f"changes its rate from {sample_rate} to {file.samplerate} Hz")
            while len(block := file.read(BLOCK_SAMPLES, "float32")):
                yield sample_rate, convert_to_mono(block, path)
    except LibsndfileError as error:
        raise ValueError(f"{path} is damaged: {error.error_string}") from error
    except AudioFileError as error:
        raise ValueError(f"{path} {error}") from error


def read_sound(sound: AudioInput) -> Sound:
    """Returns the whole signal as mono float32 samples."""
    sample_rate, blocks = read_audio_blocks(sound)
    return Sound(np.concatenate([np.empty(0, np.float32), *blocks]), sample_rate)


def convert_to_mono(samples: Any, origin: object = "the sound") -> Samples:
    """Converts a block of samples to mono float32. `origin` names the input in errors."""
    samples = np.asarray(samples)
    _check_sample_shape(samples, origin)
    if samples.itemsize == 8:  # A block of a valid int32 signal may be almost silent.
        _check_integer_scale(samples)
    return _scale_and_downmix(samples, origin)


def _scale_and_downmix(samples: NDArray[Any], origin: object = "the sound") -> Samples:
    if samples.dtype.kind in "iu":
        limits = np.iinfo(samples.dtype)
        samples = (samples.astype(np.float32) - limits.min) / 2 ** (limits.bits - 1) - 1
    if not np.isfinite(samples).all():
        raise ValueError(f"{origin} has samples that are not finite")
    return np.asarray(samples.mean(axis=1) if samples.ndim == 2 else samples, np.float32)


def _check_sample_shape(samples: NDArray[Any], origin: object) -> None:
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and samples.shape[1] > MAX_CHANNEL_COUNT):
        raise ValueError(
            f"the samples of {origin} must be [time] or [time, channels], with at most "
            f"{MAX_CHANNEL_COUNT} channels; received shape {samples.shape}"
        )


def _check_integer_scale(samples: NDArray[Any]) -> None:
    """Rejects integers in a wider type than their bit depth, which would be read as silence."""
    if samples.dtype.kind not in "iu" or samples.itemsize < 4 or not samples.any():
        return
    minimum, maximum = int(samples.min()), int(samples.max())
    # 24-bit samples in an int32 array are multiples of 256, however small they are.
    is_24_bit = samples.itemsize == 4 and not (samples & 0xFF).any()
    if max(-minimum, maximum) <= 2 ** (4 * samples.itemsize) and not is_24_bit:
        raise ValueError(
            f"integer samples must fill the range of their type; received {samples.dtype} samples "
            f"from {minimum} to {maximum}. Pass an array of the recording's type, such as "
            "np.array(samples, np.int16), or floats from -1 to 1"
        )


def validate_sample_rate(rate: int, origin: object = "the sound") -> int:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise ValueError(
            f"{origin} has a rate of {rate} Hz, outside [{MIN_SAMPLE_RATE}, {MAX_SAMPLE_RATE}]"
        )
    return int(rate)


def read_image(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """Reads an image as a viewer shows it: upright, with any transparency composited on white.

    Returns:
        RGB pixels of shape `[height, width, 3]`.

    Raises:
        ValueError: If the file is not an image, is corrupt or has more than `MAX_PIXELS` pixels.
    """
    from PIL import Image, UnidentifiedImageError

    from tf_nlm.data.images import decode_rgb

    path = _validate_file_path(path)
    try:
        with Image.open(path) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            return np.asarray(decode_rgb(file))
    except UnidentifiedImageError as error:
        raise ValueError(f"{path} is not an image file, such as JPEG or PNG") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _validate_file_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected the path of a file, not {type(path).__name__}")
    path = to_local_path(path)
    if not os.path.isfile(path):  # noqa: PTH113  (It does not raise on a name that is too long.)
        raise FileNotFoundError(f"{path}: no such file")
    return path
