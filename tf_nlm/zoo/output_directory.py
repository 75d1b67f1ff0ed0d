"""Exclusive, atomic writes to a model directory.

The directory may be a mount point or have a read-only parent, so it is never renamed. A model is
written to the subdirectory `STAGING`, and renaming that to `COMMITTED` is the commit. Readers use
`COMMITTED` until each of its files has a link at the top level. After a kill, the next writer
completes those links.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tf_nlm.common.atomic_files import commit_file, remove_abandoned_staging, report_disk_full
from tf_nlm.zoo.documents import is_generated_document
from tf_nlm.zoo.manifest import MANIFEST, TOKENIZER, WEIGHTS, Manifest
from tf_nlm.zoo.model_directory import (
    CHECKPOINT,
    COMMITTED,
    CSV_LOG,
    DOCUMENTS,
    EVENTS,
    LOGS,
    MODEL_FILES,
    get_legacy_backup,
    read_consistently,
    resolve_legacy_backup,
)

LOCK, STAGING = ".tf_nlm.lock", ".tf_nlm.staging"
_IGNORED_NAMES = (LOCK, STAGING, CHECKPOINT, "lost+found")
_CSV_LOG_HEADER = b"step,epoch,seconds,"


class OutputDirectory:
    """The directory of a model. Every write must occur inside `lock`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.is_locked = False

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Creates and locks the directory, and completes an interrupted write.

        The lock ends with the block or the process. Directories that it created are removed if they
        are empty at the end.

        Raises:
            BlockingIOError: If another writer holds the lock.
            OSError: If the directory cannot be written.
        """
        if self.path.exists() and not self.path.is_dir():
            raise _create_occupied_error(self.path)
        with contextlib.ExitStack() as stack:
            try:
                if (backup := resolve_legacy_backup(self.path)) != self.path:
                    backup.rename(self.path)
                stack.enter_context(_create_directory(self.path))
                stack.enter_context(_lock_file(self.path / LOCK))
                self._check_writable()
            except BlockingIOError:
                raise BlockingIOError(
                    f"the output directory {self.path} is locked by another training run or save; "
                    "wait for it to end, or choose another directory"
                ) from None
            except OSError as error:
                raise type(error)(
                    f"cannot write to the output directory {self.path}: {error.strerror}"
                ) from error
            self._install_committed_model()
            self._merge_legacy_backup()
            remove_abandoned_staging(self.path)
            self.is_locked = True
            try:
                yield
            finally:
                self.is_locked = False

    def read_manifest(self) -> Manifest | None:
        """Returns the manifest of the current model, or `None` if there is no model."""
        return read_consistently(
            resolve_legacy_backup(self.path),
            lambda current: Manifest.read(current) if (current / MANIFEST).exists() else None,
        )

    def check_available(self, overwrite: bool) -> None:
        """Raises `FileExistsError` if writing a model would replace files without permission."""
        if not (self.path / MANIFEST).exists():
            if not all(x.name in _IGNORED_NAMES or _is_run_log(x) for x in self.path.iterdir()):
                raise _create_occupied_error(self.path)
            return
        if not overwrite:
            raise FileExistsError(
                f"{self.path} holds a model already; choose another path, or overwrite it"
            )
        checksums = Manifest.read(self.path).checksums  # Other programs write a manifest.json too.
        for name in (WEIGHTS, TOKENIZER):
            if name not in checksums and (self.path / name).exists():
                raise FileExistsError(
                    f"{self.path / name} is not part of the model in that directory; move it, or "
                    "choose another path"
                )

    @contextlib.contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yields a temporary path, whose file atomically replaces `name` after the block."""
        with report_disk_full(self.path / name), self._create_staging() as staging:
            yield staging / name
            commit_file(staging / name, self.path / name)

    @contextlib.contextmanager
    def write_model(self) -> Iterator[Path]:
        """Yields an empty directory, whose files atomically replace the model after the block."""
        with report_disk_full(self.path):
            with self._create_staging() as staging:
                yield staging
                commit_file(staging, self.path / COMMITTED)
            self._install_committed_model()

    @contextlib.contextmanager
    def _create_staging(self) -> Iterator[Path]:
        staging = self.path / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _check_writable(self) -> None:
        """Tests a write. An existing lock file may be left over from a killed process."""
        with self._create_staging():
            if (log := self.path / LOGS / CSV_LOG).is_file() and (self.path / CHECKPOINT).exists():
                log.open("ab").close()

    def _install_committed_model(self) -> None:
        """Idempotent. The previous manifest identifies its documents, so it is replaced last."""
        committed = self.path / COMMITTED
        if not committed.is_dir() or committed.is_symlink():
            return
        with self._create_staging() as staging:
            for name in MODEL_FILES:
                source, target = committed / name, self.path / name
                if name in DOCUMENTS and os.path.lexists(target):
                    if not is_generated_document(target):
                        continue
                    target.unlink()
                if source.exists():
                    _link_or_copy(source, staging / name)
                    commit_file(staging / name, target)
            committed.rename(staging / COMMITTED)

    def _merge_legacy_backup(self) -> None:
        """Moves the user's files out of a backup that an earlier release did not delete."""
        backup = get_legacy_backup(self.path)
        if not backup.is_dir() or not (self.path / MANIFEST).exists():
            return
        with contextlib.suppress(OSError):  # The parent is read-only, or a name is in both.
            for source in sorted(backup.iterdir(), key=lambda path: path.name == MANIFEST):
                target, is_document = self.path / source.name, source.name in DOCUMENTS
                if is_generated_document(source) if is_document else source.name in MODEL_FILES:
                    source.unlink()
                elif not os.path.lexists(target) or (is_document and is_generated_document(target)):
                    source.replace(target)
            backup.rmdir()


@contextlib.contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # It is not empty.
            for path in missing:
                path.rmdir()


@contextlib.contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    """Holds a lock on `path` and then deletes the file, or raises `BlockingIOError`."""
    import filelock  # Slow to import.

    try:
        lock = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and many network file systems have no hard links.
        shutil.copyfile(source, target)


def _is_run_log(path: Path) -> bool:
    """Whether `path` is a `logs` directory with only the files of `tf_nlm.training`."""
    if path.name != LOGS or not path.is_dir():
        return False
    if (path / CSV_LOG).is_file():
        with (path / CSV_LOG).open("rb") as file:
            if not _CSV_LOG_HEADER.startswith(file.read(len(_CSV_LOG_HEADER))):
                return False
    return all(child.name.startswith((CSV_LOG, EVENTS)) for child in path.iterdir())


def _create_occupied_error(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists and is not a model directory; choose another path")
