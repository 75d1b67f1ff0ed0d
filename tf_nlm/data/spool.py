"""Spools large data to a temporary file. It is unnamed, so a killed process leaves nothing."""

import bisect
import marshal
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

MAX_IN_MEMORY_BYTES = 2**23
BLOCK_CHARACTERS = 2**16


class Spool:
    """An append-only byte buffer that any thread may read."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = 0
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot spool the text to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR "
                "to a directory with free space for twice the size of the text"
            ) from error
        self.size += len(data)

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(max(stop - start, 0))


class SpooledLines:
    """Lines that can be read repeatedly: all of them, a range, or one block at a time."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._spool, self._byte_offsets, self._line_offsets = Spool(), [0], [0]
        block: list[str] = []
        size = 0
        for line in lines:
            block.append(line)
            if (size := size + len(line) + 1) >= BLOCK_CHARACTERS:
                self._append_block(block)
                block, size = [], 0
        if block:
            self._append_block(block)

    def _append_block(self, block: list[str]) -> None:
        self._spool.append(marshal.dumps(list(map(str, block))))
        self._byte_offsets.append(self._spool.size)
        self._line_offsets.append(self._line_offsets[-1] + len(block))

    def __len__(self) -> int:
        return self._line_offsets[-1]

    def __iter__(self) -> Iterator[str]:
        return self.between(0, len(self))

    @property
    def blocks(self) -> range:
        return range(len(self._line_offsets) - 1)

    def block(self, index: int) -> Sequence[str]:
        lines: list[str] = marshal.loads(self._spool.read(*self._byte_offsets[index : index + 2]))
        return lines

    def between(self, start: int, stop: int) -> Iterator[str]:
        starts = self._line_offsets
        for index in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
            yield from self.block(index)[max(start - starts[index], 0) : stop - starts[index]]
