"""Locates the samples of a WAV file. `tf_nlm.serving.media.wav` has the same rules in a graph."""

import mmap
import re
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tf_nlm.data.audio.stream import AudioFileError, AudioStream, iterate_blocks

PCM, FLOAT, A_LAW, MU_LAW, EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
MAX_CHUNK_COUNT = 256
MAX_TRAILING_BYTES = 1024
"""The limit on unidentified trailing content. More may be samples that the header omits."""
CHUNK_ID_PATTERN = "[ -~]{4}"
TAG_PATTERN = "ID3|TAG|APETAGEX"
PLACEHOLDER_MARGIN = 2**16

_SUBTYPES = {
    (PCM, 1): "PCM_U8",
    (PCM, 2): "PCM_16",
    (PCM, 3): "PCM_24",
    (PCM, 4): "PCM_32",
    (FLOAT, 4): "FLOAT",
    (FLOAT, 8): "DOUBLE",
    (A_LAW, 1): "ALAW",
    (MU_LAW, 1): "ULAW",
}
_CHUNK_ID, _TAG = re.compile(CHUNK_ID_PATTERN.encode()), re.compile(TAG_PATTERN.encode())


def is_placeholder_size(size: int) -> bool:
    """Whether `size` is near a multiple of 2^31, as a program that writes to a pipe declares it."""
    shifted = size + PLACEHOLDER_MARGIN
    return (shifted >= 2**31) & (shifted % 2**31 < 2 * PLACEHOLDER_MARGIN)  # Also for tensors.


def find_wav_streams(data: mmap.mmap) -> list[AudioStream]:
    """Returns no streams unless `data` is a WAV file whose header libsndfile would misread."""
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return []
    chunks = _find_chunks(data)
    if b"fmt " not in chunks or b"data" not in chunks:
        return []
    start = chunks[b"data"]
    declared_size = _read_integer(data, start - 4, 4)
    if data[:4] == b"RF64" and b"ds64" in chunks:
        declared_size = _read_integer(data, chunks[b"ds64"] + 8, 6)
    end = _find_data_end(data, start, declared_size)

    format_offset = chunks[b"fmt "]
    fields = data[format_offset : format_offset + 16].ljust(16, b"\0")
    encoding, channel_count, sample_rate, _, block_align, bit_depth = struct.unpack(
        "<HHIIHH", fields
    )
    if encoding == EXTENSIBLE:
        encoding = _read_integer(data, format_offset + 24, 2)
    sample_size = (bit_depth + 7) // 8
    is_padded = (encoding, sample_size, block_align) == (PCM, 3, 4 * channel_count)
    if end == start + declared_size and not is_padded:
        return []
    subtype = _SUBTYPES.get((encoding, 4 if is_padded else sample_size))
    if subtype is None or not channel_count or not 0 < sample_rate < 2**31:
        if declared_size:
            return []  # libsndfile limits the size to that of the file, or rejects the format.
        raise AudioFileError(f"has an unclosed header, with the unsupported format {encoding}")
    blocks = _align_samples(data, start, end) if is_padded else iterate_blocks(data, start, end)
    options = {"samplerate": sample_rate, "channels": channel_count, "subtype": subtype}
    return [AudioStream(blocks, {"format": "RAW", "endian": "LITTLE", **options})]


def _read_integer(data: mmap.mmap, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")


def _find_chunks(data: mmap.mmap) -> dict[bytes, int]:
    """Maps each chunk id, up to `data`, to the offset of the chunk's content."""
    chunks: dict[bytes, int] = {}
    offset = 12
    for _ in range(MAX_CHUNK_COUNT):
        if offset + 8 > len(data) or b"data" in chunks:
            break
        chunks.setdefault(data[offset : offset + 4], offset + 8)
        size = _read_integer(data, offset + 4, 4)
        offset += 8 + size + size % 2
    return chunks


def _find_data_end(data: mmap.mmap, start: int, declared_size: int) -> int:
    file_size, end = len(data), start + declared_size
    if end > file_size:
        # Some programs write the length of the whole file in both size fields.
        sizes = {declared_size, _read_integer(data, 4, 4)}
        if is_placeholder_size(declared_size) or sizes <= {file_size, file_size - 8}:
            return file_size
        raise AudioFileError.from_sizes(file_size - start, declared_size)
    padded_end = end + declared_size % 2  # Not every program writes the pad byte.
    if b"RIFF" in (data[end : end + 4], data[padded_end : padded_end + 4]):
        raise AudioFileError(f"has a second WAV file at byte {end}; join them with an audio editor")
    if _is_metadata(data, end) or _is_metadata(data, padded_end):
        return end
    if declared_size == 0 or is_placeholder_size(declared_size):
        return file_size
    trailing_blocks = iterate_blocks(data, end, file_size)
    if file_size - end > MAX_TRAILING_BYTES and any(x.strip(b"\0") for x in trailing_blocks):
        raise AudioFileError(
            f"has {file_size - end} bytes after the {declared_size} bytes of audio that its header "
            "declares; repair the header, or save the file again"
        )
    return end


def _is_metadata(data: mmap.mmap, offset: int) -> bool:
    chunk_end = offset + 8 + _read_integer(data, offset + 4, 4)
    return bool(
        _TAG.match(data, offset) or (_CHUNK_ID.match(data, offset) and chunk_end <= len(data))
    )


def _align_samples(data: mmap.mmap, start: int, end: int) -> Iterator[bytes]:
    """Yields 32-bit samples for 24-bit samples in 4 bytes.

    The WAV specification puts them in the high bytes. ALSA's S24_LE puts them in the low bytes.
    """

    def iterate_samples() -> Iterator[NDArray[np.uint32]]:
        for block in iterate_blocks(data, start, end):
            yield np.frombuffer(block, "<u4", len(block) // 4)

    if not any((samples & 0xFF).any() for samples in iterate_samples()):
        shift = 0
    elif all(np.isin(samples >> 24, (0, 0xFF)).all() for samples in iterate_samples()):
        shift = 8
    else:
        raise AudioFileError("declares 24-bit samples in 4 bytes, but its samples use all 4 bytes")
    for samples in iterate_samples():
        yield (samples << shift).tobytes()
