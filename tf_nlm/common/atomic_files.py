"""Atomic file writes, local paths, checksums and the cache directory."""

import contextlib
import errno
import glob
import hashlib
import os
import re
import shutil
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

_STAGING, _LOCK, _CONTENT = ".staging", "lock", "content"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# One slash suffices, because `Path` collapses `gs://bucket` to `gs:/bucket`.
_URI = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]+):(?://(?P<host>[^/]*)|(?=/))", re.IGNORECASE)


def to_local_path(location: str | os.PathLike[str]) -> Path:
    """Converts a path or a `file://` URI to a `Path`, with `~` expanded.

    Raises:
        ValueError: If `location` is a URI with another scheme, or with a remote host.

    >>> to_local_path("file:///models/my%20model")
    PosixPath('/models/my model')
    """
    text = os.fspath(location)
    uri = _URI.match(text)
    if uri is None:
        path = Path(os.path.expanduser(text))  # noqa: PTH111  # Path's method raises on `~draft`.
        # `Path` drops the prefix of `./gs:/name`, which would then be a URI.
        return path.absolute() if _URI.match(str(path)) else path
    if uri["scheme"].lower() != "file":
        raise ValueError(
            f"the scheme {uri['scheme']}:// is not supported; expected a local path or a file:// "
            f"URI, received {text}"
        )
    if uri["host"] not in (None, "", "localhost"):
        raise ValueError(
            f"expected a file:// URI with an absolute path, such as file:///models/name; received "
            f"{text}, whose host is {uri['host']}"
        )
    return Path(urllib.parse.unquote(text[uri.end() :], errors="surrogateescape"))


@contextlib.contextmanager
def create_staging_path(target: Path) -> Iterator[Path]:
    """Yields an unused path beside `target`, to write to and then pass to `commit_file`.

    Uncommitted content is removed, as is the staged content of killed processes for this `target`.
    """
    import filelock  # Slow to import.

    with report_disk_full(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned_staging(target)
        name_parts = _STAGING, f".{target.name}.", target.parent  # Suffix, prefix, directory.
        with (
            tempfile.TemporaryDirectory(*name_parts, ignore_cleanup_errors=True) as directory,
            filelock.FileLock(Path(directory, _LOCK)),
        ):
            Path(directory, _CONTENT).mkdir()
            yield Path(directory, _CONTENT, target.name)


def remove_abandoned_staging(target: Path) -> None:
    """Removes the staging directories that killed processes left beside `target`."""
    import filelock

    for directory in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 8}{_STAGING}"):
        with contextlib.suppress(OSError):
            # A writer holds its lock throughout, except briefly during setup and cleanup.
            if (directory / _CONTENT).exists() or time.time() - directory.stat().st_mtime > 2:
                with filelock.FileLock(directory / _LOCK, timeout=0):
                    shutil.rmtree(directory)


@contextlib.contextmanager
def report_disk_full(target: Path) -> Iterator[None]:
    """Adds `target` to the message of a disk-full error, which the system error omits."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise OSError(
            f"cannot write {target}: {error.strerror}. Previously saved files are intact; free "
            "disk space and try again"
        ) from error


def commit_file(staged: Path, target: Path) -> None:
    """Flushes `staged` and renames it to `target`. A non-empty directory is never replaced."""
    _flush_to_disk(staged)
    staged.replace(target)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    if configured_directory := os.environ.get("TF_NLM_CACHE"):
        return to_local_path(configured_directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tf_nlm"


def _flush_to_disk(staged: Path) -> None:
    for path in staged.rglob("*") if staged.is_dir() else [staged]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
