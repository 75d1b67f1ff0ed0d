"""Counts the frames of an MP3 file.

libsndfile stops at the length in the first Xing frame or, without one, at an estimate from the
first frame's bit rate. Both are wrong for concatenated files, and the estimate is wrong for a
variable bit rate.
"""

import dataclasses
import functools
import itertools
import mmap
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tf_nlm.data.audio.stream import AudioFileError, AudioStream, iterate_blocks

_MPEG_1 = 3
_SAMPLE_RATES = {
    _MPEG_1: (44_100, 48_000, 32_000),
    2: (22_050, 24_000, 16_000),
    0: (11_025, 12_000, 8000),
}
_MPEG_1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_FRAME_OR_TAG = re.compile(
    rb"(?s)\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|ID3[\x02-\x04]\x00.[\x00-\x7f]{4}|(?<!APE)TAG"
)
_HAS_FRAME_COUNT = 1
_ID3_V1_SIZE = 128
_MAX_TAG_PADDING = 2**16


class _FrameHeader(NamedTuple):
    size: int
    sample_rate: int
    xing_offset: int
    """The size of the header and the side information, which depends on the channel count."""


@dataclasses.dataclass
class _FrameSequence:
    """The audio frames of one encoded file."""

    header: _FrameHeader
    start: int
    audio_start: int
    end: int
    declared_count: int | None
    frame_count: int = 0

    @property
    def has_valid_length(self) -> bool:
        return self.declared_count is not None and self.frame_count <= self.declared_count


def find_mp3_streams(data: mmap.mmap) -> list[AudioStream]:
    """Returns no streams unless `data` is MPEG Layer III that lacks its total length."""
    if not _is_mp3(data):
        return []
    sequences = _find_sequences(data)
    for sequence in sequences:
        # Some encoders include the Xing frame in its own count.
        if sequence.frame_count + 1 < (sequence.declared_count or 0):
            raise AudioFileError(
                f"is truncated: it has {sequence.frame_count} of its {sequence.declared_count} "
                "MP3 frames"
            )
    if len(sequences) == 1 and sequences[0].has_valid_length:
        return []
    return [_create_stream(data, sequence) for sequence in sequences if sequence.frame_count]


def _is_mp3(data: mmap.mmap) -> bool:
    """Other formats may also start with ID3 tags, and contain a few apparent frames by chance."""
    offset = 0
    while (tag_end := _skip_tag(data, offset)) > offset:
        offset = tag_end
    padding_size = _MAX_TAG_PADDING if offset else 0
    return _parse_header(data[offset : offset + padding_size + 4].lstrip(b"\0")[:4]) is not None


def _find_sequences(data: mmap.mmap) -> list[_FrameSequence]:
    sequences: list[_FrameSequence] = []
    for offset, header in _iterate_frames(data):
        end, declared_count = offset + header.size, _read_frame_count(data, offset, header)
        if declared_count is not None:
            sequences.append(_FrameSequence(header, offset, end, end, declared_count))
            continue
        if not sequences or sequences[-1].header[1:] != header[1:]:
            sequences.append(_FrameSequence(header, offset, offset, end, None))
        sequences[-1].end = end
        sequences[-1].frame_count += 1
    return sequences


def _iterate_frames(data: mmap.mmap) -> Iterator[tuple[int, _FrameHeader]]:
    """Yields the offset and the header of each complete frame, and skips tags and other bytes."""
    offset, previous_end = 0, -1
    while match := _FRAME_OR_TAG.search(data, offset):
        offset = match.start()
        header = _parse_header(data[offset : offset + 4])
        if header is None or offset + header.size > len(data):
            offset = max(_skip_tag(data, offset), offset + 1)
            continue
        end = offset + header.size
        next_header = _parse_header(data[end : end + 4])
        if offset == previous_end or (
            next_header and next_header.sample_rate == header.sample_rate
        ):
            yield offset, header
            offset = previous_end = end
        else:  # A sync word without a neighboring frame is part of a tag.
            offset += 1


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> _FrameHeader | None:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version, bit_rate_index, rate_index = header[1] >> 3 & 3, header[2] >> 4, header[2] >> 2 & 3
    if version not in _SAMPLE_RATES or bit_rate_index in (0, 15) or rate_index == 3:
        return None
    sample_rate = _SAMPLE_RATES[version][rate_index]
    padding, is_mono = header[2] >> 1 & 1, header[3] >> 6 == 3
    if version == _MPEG_1:
        size = 144_000 * _MPEG_1_KILOBITS[bit_rate_index] // sample_rate
        return _FrameHeader(size + padding, sample_rate, 21 if is_mono else 36)
    size = 72_000 * _MPEG_2_KILOBITS[bit_rate_index] // sample_rate
    return _FrameHeader(size + padding, sample_rate, 13 if is_mono else 21)


def _skip_tag(data: mmap.mmap, offset: int) -> int:
    """Returns the end of the ID3 tag at `offset`, or `offset` if there is none."""
    if data[offset : offset + 3] == b"TAG":
        return offset + _ID3_V1_SIZE
    if data[offset : offset + 3] != b"ID3":
        return offset
    size = 0
    for byte in data[offset + 6 : offset + 10]:
        size = size << 7 | byte
    return offset + 10 + size


def _read_frame_count(data: mmap.mmap, offset: int, header: _FrameHeader) -> int | None:
    """Returns None unless the frame is a Xing frame, and 0 if that has no frame count."""
    tag = data[offset + header.xing_offset : offset + header.xing_offset + 12]
    if tag[:4] not in (b"Xing", b"Info") or len(tag) < 12:
        return None
    return int.from_bytes(tag[8:]) if tag[7] & _HAS_FRAME_COUNT else 0


def _create_stream(data: mmap.mmap, sequence: _FrameSequence) -> AudioStream:
    if sequence.has_valid_length:  # The encoder's own Xing frame also gives the padding to trim.
        return AudioStream(iterate_blocks(data, sequence.start, sequence.end), {})
    first_header = data[sequence.audio_start : sequence.audio_start + 4]
    # The first frame's format, with no checksum and the highest bit rate, so that the tag fits.
    header = bytes([0xFF, first_header[1] | 1, 0xE0 | first_header[2] & 0x0C, first_header[3]])
    layout = _parse_header(header)
    assert layout is not None
    tag = struct.pack(">4sII", b"Xing", _HAS_FRAME_COUNT, sequence.frame_count)
    xing_frame = (header.ljust(layout.xing_offset, b"\0") + tag).ljust(layout.size, b"\0")
    audio_blocks = iterate_blocks(data, sequence.audio_start, sequence.end)
    return AudioStream(itertools.chain([xing_frame], audio_blocks), {})
