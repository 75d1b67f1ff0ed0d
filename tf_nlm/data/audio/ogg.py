"""Splits a chained Ogg file, of which libsndfile reads only the first stream."""

import itertools
import mmap

from tf_nlm.data.audio.stream import AudioFileError, AudioStream, iterate_blocks

_PAGE_HEADER_SIZE = 27
_BEGINNING_OF_STREAM = 2


def find_ogg_streams(data: mmap.mmap) -> list[AudioStream]:
    """Returns no streams unless `data` is an Ogg file with more than one."""
    start_offsets, offset, was_first_page = [], 0, False
    while data[offset : offset + 4] == b"OggS":
        table_offset = offset + _PAGE_HEADER_SIZE
        body_offset = table_offset + sum(data[table_offset - 1 : table_offset])
        page_end = body_offset + sum(data[table_offset:body_offset])
        if page_end > len(data):
            raise AudioFileError(f"is truncated: it ends inside the Ogg page at byte {offset}")
        is_first_page = bool(data[offset + 5] & _BEGINNING_OF_STREAM)
        if is_first_page and not was_first_page:  # Adjacent first pages are multiplexed streams.
            start_offsets.append(offset)
        offset, was_first_page = page_end, is_first_page
    if len(start_offsets) < 2:
        return []
    ranges = itertools.pairwise([*start_offsets, len(data)])
    return [AudioStream(iterate_blocks(data, start, end), {}) for start, end in ranges]
