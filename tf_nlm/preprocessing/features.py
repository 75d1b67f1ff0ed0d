"""Extracts features from images and audio."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.common.types import Floats
from tf_nlm.data.examples import Sound
from tf_nlm.data.media import (
    AudioInput,
    convert_to_mono,
    read_audio_blocks,
    read_image,
    validate_sample_rate,
)
from tf_nlm.layers.audio import FRAMES_PER_SECOND, get_frame_offset
from tf_nlm.models.audio_rnn import TRAILING_SILENCE_DIVISOR, AudioRNN
from tf_nlm.models.resnet import ResNet
from tf_nlm.ops.function_cache import FunctionCache, Signature
from tf_nlm.preprocessing.packing import Inputs, pad_sequences

AUDIO_SORT_BUFFER_SIZE = 256
MAX_AUDIO_BATCH_STEPS = 8192
IMAGE_BATCH_SIZE = 8


class StreamingFeatureExtractor:
    """Extracts audio features chunk by chunk. The result is independent of the chunk sizes."""

    def __init__(self, function_cache: FunctionCache, network: AudioRNN, sample_rate: int) -> None:
        signature: Signature = [((None,), "float32"), ((), "int32"), ((), "int32")]
        self._compute_features = function_cache.get_function(
            "sound", network.compute_partial_features, signature
        )
        self._stride = network.stride
        self._sample_rate = validate_sample_rate(sample_rate)
        self._pending_samples = np.empty(0, np.float32)
        self._frame_index = 0

    def process_chunk(self, samples: Any) -> Floats:
        """Returns the features of the steps that `samples` completes."""
        samples = np.concatenate([self._pending_samples, convert_to_mono(samples)])
        sample_rate, start = self._sample_rate, self._frame_index
        features = ops.convert_to_numpy(
            self._compute_features(samples, np.int32(sample_rate), np.int32(start))
        )
        end = start + len(features) * self._stride
        self._pending_samples = samples[
            get_frame_offset(end, sample_rate) - get_frame_offset(start, sample_rate) :
        ]
        self._frame_index = end % FRAMES_PER_SECOND  # Frame offsets repeat every second.
        return np.asarray(features)

    def create_trailing_silence(self) -> Floats:
        """Returns the silence that follows the last chunk."""
        return np.zeros(self._sample_rate // TRAILING_SILENCE_DIVISOR, np.float32)

    def append_trailing_silence(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        """Appends the silence to the last block, which halves the calls for short audio."""
        iterator = iter(blocks)
        block = next(iterator, np.empty(0, np.float32))
        for next_block in iterator:
            yield block
            block = next_block
        yield np.concatenate([block, self.create_trailing_silence()])


def extract_audio_features(
    function_cache: FunctionCache, network: AudioRNN, audio: AudioInput
) -> Floats:
    sample_rate, blocks = read_audio_blocks(audio)
    extractor = StreamingFeatureExtractor(function_cache, network, sample_rate)
    return np.concatenate(
        list(map(extractor.process_chunk, extractor.append_trailing_silence(blocks)))
    )


def extract_image_features(
    function_cache: FunctionCache, network: ResNet, paths: Iterable[str | os.PathLike[str]]
) -> Iterator[Floats]:
    size = network.image_size
    resize_image = function_cache.get_function(
        "resized", network.resize_image, [((None, None, 3), "uint8")]
    )
    compute_features = function_cache.get_function(
        "image", network.features, [((None, size, size, 3), "float32")]
    )
    for batch_paths in iterate_chunks(IMAGE_BATCH_SIZE, paths):
        images = ops.stack([resize_image(read_image(path)) for path in batch_paths])
        yield from ops.convert_to_numpy(compute_features(images))


def collate_sources(sources: Sequence[NDArray[Any]]) -> Inputs:
    """Pads ids or features into one batch."""
    source = pad_sequences(sources, 0, sources[0].dtype.type)
    lengths = np.array([[len(array)] for array in sources])
    return {"source": source, "padding_mask": np.arange(source.shape[1]) < lengths}


def validate_source_list(sources: Iterable[Any]) -> Iterator[Any]:
    """Raises `TypeError` for a single source, which would be iterated element by element."""
    if isinstance(sources, str | bytes | os.PathLike | Sound):
        raise TypeError(f"expected a list, not one {type(sources).__name__}: put it in a list")
    return iter(sources)


def format_source_name(source: Any, index: int) -> str:
    """Returns the name of an image or audio source for an error message."""
    return f"sound {index}" if isinstance(source, Sound) else str(source)


def iterate_chunks(size: int, items: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])
