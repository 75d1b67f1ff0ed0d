"""Opens the audio streams of a file with libsndfile."""

import mmap
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import soundfile

from tf_nlm.data.audio.mp3 import find_mp3_streams
from tf_nlm.data.audio.ogg import find_ogg_streams
from tf_nlm.data.audio.stream import AudioFileError
from tf_nlm.data.audio.wav import find_wav_streams, is_placeholder_size

# libsndfile reads the available part of a truncated AIFF, AU or W64 file, and only logs its size.
_SIZE_MISMATCH = re.compile(r"(?m)^ *(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
_UNKNOWN_FORMAT_MESSAGE = "is not a sound file, such as WAV, or is damaged"


class _SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise `read` seeks after each block, which corrupts the next frames of an MP3."""
        return False


def open_streams(path: Path) -> Iterator[Any]:
    """Yields an open `soundfile.SoundFile` for each stream of the file, in order.

    Raises:
        AudioFileError: If the file is truncated, corrupt or in an unknown format.
    """
    if not path.stat().st_size:
        raise AudioFileError(_UNKNOWN_FORMAT_MESSAGE)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        streams = find_wav_streams(data) or find_ogg_streams(data) or find_mp3_streams(data)
        if not streams:
            yield from _open_sound_file(os.fsencode(path))
        for stream in streams:
            # Not a file-like view: libsndfile's Python callbacks swallow KeyboardInterrupt.
            with tempfile.TemporaryFile() as copy:
                copy.writelines(stream.blocks)
                copy.seek(0)
                yield from _open_sound_file(copy.fileno(), closefd=False, **stream.options)


def _open_sound_file(source: bytes | int, **options: Any) -> Iterator[Any]:
    try:
        file = _SequentialSoundFile(source, **options)
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError is for a `.raw` file.
        raise AudioFileError(_UNKNOWN_FORMAT_MESSAGE) from error
    with file:
        if mismatch := _SIZE_MISMATCH.search(file.extra_info):
            declared_size, actual_size = map(int, mismatch.groups())
            if actual_size < declared_size and not is_placeholder_size(declared_size):
                raise AudioFileError.from_sizes(actual_size, declared_size)
        yield file
