"""The layout of a model directory, and consistent reads of one that is being written."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tf_nlm.zoo.manifest import CARD, MANIFEST, RECIPE, TOKENIZER, WEIGHTS

Result = TypeVar("Result")

DOCUMENTS = (RECIPE, CARD)
MODEL_FILES = (WEIGHTS, TOKENIZER, *DOCUMENTS, MANIFEST)
CHECKPOINT = "training.checkpoint"
LOGS, CSV_LOG, EVENTS = "logs", "training.csv", "events.out.tfevents."
COMMITTED = ".tf_nlm.committed"
"""A subdirectory with the complete new model, while its files replace the previous model's."""
MAX_READ_ATTEMPTS = 1000


def get_legacy_backup(directory: Path) -> Path:
    """Returns the path to which earlier releases moved `directory` while replacing it."""
    return directory.parent / f".{directory.name}.replaced"


def resolve_legacy_backup(directory: Path) -> Path:
    """Returns the backup of `directory` if only that exists, and otherwise `directory`."""
    backup = get_legacy_backup(directory)
    return backup if not directory.exists() and backup.is_dir() else directory


def get_current_directory(directory: Path) -> Path:
    """Returns `directory`, or its subdirectory that holds a more recent model."""
    return _get_version(directory)[0]


def read_consistently(directory: Path, read: Callable[[Path], Result]) -> Result:
    """Calls `read` on the current directory until no write overlaps the call.

    It takes no lock and writes nothing, so `directory` may be read-only.
    """
    for _ in range(MAX_READ_ATTEMPTS):
        version = _get_version(directory)
        try:
            result = read(version[0])
        except (OSError, ValueError):
            if _get_version(directory) == version:
                raise
        else:
            if _get_version(directory) == version:
                return result
    raise OSError(f"{directory} was rewritten during each of {MAX_READ_ATTEMPTS} reads")


def _get_version(directory: Path) -> tuple[Path, int, int]:
    """Returns the current directory, with the inode and modification time of its manifest."""
    for candidate in (directory / COMMITTED, directory):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = (candidate / MANIFEST).stat()
            return candidate, status.st_ino, status.st_mtime_ns
    return directory, 0, 0
