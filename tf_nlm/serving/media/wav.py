"""Decodes a WAV file in a graph, by the rules of `tf_nlm.data.audio.wav`."""

from typing import Any

import tensorflow as tf

from tf_nlm.data.audio import wav
from tf_nlm.data.media import MAX_CHANNEL_COUNT, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from tf_nlm.serving.media.buffer import (
    Buffer,
    get_first,
    get_status,
    is_one_of,
    open_buffer,
    require_ok,
)
from tf_nlm.serving.status import STATUS_OK

GUID_SUFFIX = bytes.fromhex("000000001000800000aa00389b71")
"""Follows the encoding in an extensible header."""


def read_wav(data: Any, most_seconds: int) -> tuple[Any, Any, Any]:
    """Decodes a WAV file to mono.

    Args:
        data: The file's bytes, as a scalar string.
        most_seconds: The maximum duration. A longer file is invalid.

    Returns:
        The samples, the sample rate and the status. An invalid file has no samples.
    """
    file, size_check = open_buffer(data)
    chunks = file.find_records(
        12,
        lambda offset: file.has_prefix(offset, b"data"),
        lambda offset: offset + 8 + (file.read_integer(offset + 4, 4) + 1) // 2 * 2,
        wav.MAX_CHUNK_COUNT,
    )
    format_offset, ds64_offset, start = (
        get_first(chunks + 8, file.has_prefix(chunks, chunk_id), 0)
        for chunk_id in (b"fmt ", b"ds64", b"data")
    )
    is_rf64 = file.has_prefix(0, b"RF64")
    declared_size = tf.where(
        is_rf64 & (ds64_offset > 0),
        file.read_integer(ds64_offset + 8, 6),
        file.read_integer(tf.maximum(start - 4, 0), 4),
    )
    end, end_status = _find_data_end(file, start, declared_size)

    encoding, channel_count, sample_rate, block_align, bit_depth, subformat = (
        file.read_integer(format_offset + offset, length)
        for offset, length in [(0, 2), (2, 2), (4, 4), (12, 2), (14, 2), (24, 2)]
    )
    has_standard_guid = file.has_prefix(format_offset + 26, GUID_SUFFIX)
    encoding = tf.where((encoding == wav.EXTENSIBLE) & has_standard_guid, subformat, encoding)
    sample_size = (bit_depth + 7) // 8
    is_pcm = encoding == wav.PCM
    is_padded = is_pcm & (sample_size == 3) & (block_align == 4 * channel_count)
    sample_size += tf.cast(is_padded, tf.int64)
    is_float = (encoding == wav.FLOAT) & is_one_of(sample_size, 4, 8)
    frame_count = (end - start) // tf.maximum(sample_size * channel_count, 1)
    status = get_status(
        size_check,
        ((file.has_prefix(0, b"RIFF") | is_rf64) & file.has_prefix(8, b"WAVE"), "not a WAV file"),
        (
            (start > 0) | (tf.size(chunks) < wav.MAX_CHUNK_COUNT),
            f"more than {wav.MAX_CHUNK_COUNT} chunks",
        ),
        ((start > 0) & (start <= file.size), "truncated"),
        ((format_offset > 0) & (channel_count > 0), "damaged"),
        require_ok(end_status),
        (
            (is_pcm & is_one_of(sample_size, 1, 2, 3, 4)) | is_float,
            "not PCM or floating-point sound",
        ),
        (channel_count <= MAX_CHANNEL_COUNT, f"more than {MAX_CHANNEL_COUNT} channels"),
        ((sample_rate >= MIN_SAMPLE_RATE) & (sample_rate <= MAX_SAMPLE_RATE), "an unusual rate"),
        (frame_count <= most_seconds * sample_rate, f"longer than {most_seconds} seconds"),
    )

    def decode_samples() -> tuple[Any, Any]:
        byte_count = frame_count * channel_count * sample_size
        codes = tf.reshape(file.codes[start : start + byte_count], [-1, sample_size])
        codes, is_valid = tf.cond(is_padded, lambda: _align_samples(codes), lambda: (codes, True))
        values = tf.case(
            [
                (is_pcm, lambda: _decode_integers(codes)),
                (sample_size == 4, lambda: tf.bitcast(tf.reshape(codes, [-1, 4]), tf.float32)),
            ],
            lambda: tf.cast(tf.bitcast(tf.reshape(codes, [-1, 8]), tf.float64), tf.float32),
        )
        samples = tf.reduce_mean(tf.reshape(values, [-1, channel_count]), 1)
        return samples, get_status(
            (is_valid, "24-bit samples that use 4 bytes"),
            (tf.reduce_all(tf.math.is_finite(samples)), "not finite"),
        )

    samples, status = tf.cond(status == STATUS_OK, decode_samples, lambda: (tf.zeros([0]), status))
    is_ok = status == STATUS_OK
    samples = samples[: tf.where(is_ok, tf.size(samples), 0)]
    return samples, tf.where(is_ok, tf.cast(sample_rate, tf.int32), MIN_SAMPLE_RATE), status


def _find_data_end(file: Buffer, start: Any, declared_size: Any) -> tuple[Any, Any]:
    """Returns the offset after the last sample, and a status."""
    end = start + declared_size
    padded_end = end + declared_size % 2
    is_unknown = wav.is_placeholder_size(declared_size) | (declared_size == 0)
    sizes = tf.stack([declared_size, file.read_integer(4, 4)])
    includes_header = tf.reduce_all((sizes == file.size) | (sizes == file.size - 8))
    has_metadata = _is_metadata(file, end) | _is_metadata(file, padded_end)
    is_padding = (file.size - end <= wav.MAX_TRAILING_BYTES) | tf.reduce_all(file.codes[end:] == 0)
    status = get_status(
        ((end <= file.size) | is_unknown | includes_header, "truncated"),
        (
            ~tf.reduce_any(file.has_prefix(tf.stack([end, padded_end]), b"RIFF")),
            "several WAV files",
        ),
        (has_metadata | is_unknown | is_padding, "more data than the header declares"),
    )
    return tf.where(is_unknown & ~has_metadata, file.size, tf.minimum(end, file.size)), status


def _is_metadata(file: Buffer, offset: Any) -> Any:
    def starts_with(pattern: str) -> Any:
        return tf.strings.regex_full_match(file.read_string(offset, 8), rf"({pattern})\C*")

    chunk_end = offset + 8 + file.read_integer(offset + 4, 4)
    is_chunk = starts_with(wav.CHUNK_ID_PATTERN) & (chunk_end <= file.size)
    return is_chunk | starts_with(wav.TAG_PATTERN)


def _align_samples(codes: Any) -> tuple[Any, Any]:
    """Returns the 3 bytes of each 24-bit sample in `[samples, 4]`, and whether one is unused."""
    is_high = tf.reduce_all(codes[:, 0] == 0)
    is_low = tf.reduce_all((codes[:, 3] == 0) | (codes[:, 3] == 0xFF))
    return tf.where(is_high, codes[:, 1:], codes[:, :3]), is_high | is_low


def _decode_integers(codes: Any) -> Any:
    """Decodes `[samples, bytes]`. 8-bit samples are unsigned, and wider ones are signed."""
    sample_size = tf.shape(codes)[1]
    high_bytes = tf.cast(codes[:, -1], tf.float32) + tf.where(sample_size == 1, 0.0, 128.0)
    weights = 256 ** tf.range(1 - tf.cast(sample_size, tf.float32), 0)
    fractions = tf.reduce_sum(tf.cast(codes[:, :-1], tf.float32) * weights, 1)
    return (high_bytes % 256 - 128 + fractions) / 128
