"""Finds dataset files under `$TF_NLM_DATA`, or else downloads them once into the cache."""

import contextlib
import hashlib
import os
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tf_nlm.common.atomic_files import (
    DISK_FULL_ERRNOS,
    commit_file,
    create_staging_path,
    get_cache_directory,
    to_local_path,
)
from tf_nlm.data.lines import open_file


@dataclass(frozen=True)
class DatasetFile:
    path: str
    url: str
    sha256: str
    """The checksum of the content, after decompression if the file is compressed."""
    counts_blank_lines: bool = False
    member: str = ""
    """The file's name inside the download, if that is a ZIP archive."""


def fetch_file(source: DatasetFile) -> Path:
    data_directory = os.environ.get("TF_NLM_DATA")
    names = [source.path + suffix for suffix in ("", ".gz", ".bz2")]
    candidates = [to_local_path(data_directory) / name for name in names] if data_directory else []
    path = next(filter(Path.exists, candidates), get_cache_directory() / "data" / source.path)
    if path.exists():
        _verify_checksum(path, source, str(path))
    elif source.url:
        _download_file(source, path)
    else:
        raise FileNotFoundError(f"$TF_NLM_DATA/{source.path} is missing, and has no download")
    return path


def unpack_archive(source: DatasetFile) -> Path:
    """Extracts a tar archive into the cache once, and returns its directory."""
    directory = get_cache_directory() / "data" / "unpacked" / source.sha256[:16]
    if not directory.exists():
        with create_staging_path(directory) as staged, tarfile.open(fetch_file(source)) as archive:
            _extract_files(archive, staged)
            with contextlib.suppress(OSError):  # Another process extracted it first.
                staged.replace(directory)
    return directory


def _extract_files(archive: tarfile.TarFile, directory: Path) -> None:
    """Extracts the regular files. `extractall` has no safe filter before Python 3.11.4."""
    directory.mkdir()
    for member in archive:
        if member.isdir():
            continue
        target = (directory / member.name).resolve()
        content = archive.extractfile(member) if member.isfile() else None
        if content is None or not target.is_relative_to(directory.resolve()):
            raise ValueError(
                f"{archive.name!s}: expected a regular file inside the archive's directory; "
                f"received the member {member.name!r}"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as file:
            shutil.copyfileobj(content, file)


def _download_file(source: DatasetFile, path: Path) -> None:
    import http.client  # These are slow to import, and rarely needed.
    import urllib.request

    with create_staging_path(path) as staged:
        try:
            with (
                urllib.request.urlopen(source.url, timeout=60) as response,
                staged.open("wb") as file,
            ):
                shutil.copyfileobj(response, file)
            if source.member:
                with zipfile.ZipFile(staged) as archive:
                    content = archive.read(source.member)
                staged.write_bytes(content)
        except (OSError, KeyError, zipfile.BadZipFile, http.client.HTTPException) as error:
            if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
                raise
            raise OSError(
                f"cannot download {source.url} ({error}); save it as $TF_NLM_DATA/{source.path}"
            ) from error
        _verify_checksum(staged, source, source.url)
        commit_file(staged, path)


def _verify_checksum(path: Path, source: DatasetFile, origin: str) -> None:
    with open_file(path, "rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    if checksum != source.sha256:
        raise ValueError(
            f"{origin} is not the published file: expected sha256 {source.sha256}, received "
            f"{checksum}"
        )
