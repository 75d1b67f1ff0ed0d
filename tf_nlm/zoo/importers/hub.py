"""Fetches a repository of the Hugging Face Hub into that library's cache."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

URI_PREFIX = "hf://"
CONFIG = "config.json"
_METADATA_PATTERNS = ["*.json", "vocab.txt", "merges.txt"]
_WEIGHT_PATTERNS = ["model.safetensors", "model-*-of-*.safetensors"]
_IGNORED_PATTERNS = ["onnx/*", "openvino/*", "coreml/*"]
PROGRESS_DELAY_SECONDS = 2


def fetch_repository(uri: str, with_weights: bool) -> Path:
    """Downloads `hf://owner/name[@revision]`. A cached commit needs no network access."""
    import huggingface_hub

    match = re.fullmatch(rf"{URI_PREFIX}([^@]+)(?:@(.+))?", uri)
    if not match:
        raise ValueError(f"expected {URI_PREFIX}owner/name, not {uri}")
    options: dict[str, Any] = {
        "revision": match[2],
        "allow_patterns": _METADATA_PATTERNS + (_WEIGHT_PATTERNS if with_weights else []),
        "ignore_patterns": _IGNORED_PATTERNS,
    }
    if re.fullmatch("[0-9a-f]{40}", match[2] or ""):
        with contextlib.suppress(OSError):
            directory = Path(
                huggingface_hub.snapshot_download(match[1], local_files_only=True, **options)
            )
            if (directory / _WEIGHT_PATTERNS[0]).exists():  # It is fetched last.
                return directory
    try:
        with _manage_progress_bars() as bar_class:
            return Path(
                huggingface_hub.snapshot_download(match[1], tqdm_class=bar_class, **options)
            )
    except Exception as error:  # The library raises its own errors and those of its HTTP client.
        reason = " ".join(str(error).split("\n\n")[0].split())
        raise OSError(f"cannot download {uri}: {reason}") from error


def has_weights(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in _WEIGHT_PATTERNS)


@contextlib.contextmanager
def _manage_progress_bars() -> Iterator[Any]:
    """Yields a tqdm class whose bars show during a slow download, on a terminal, and are erased.

    huggingface_hub leaves some bars open, and redraws them regardless of tqdm's own `delay`.
    """
    from tqdm import tqdm

    start_time = time.monotonic()

    class TransientBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            kwargs.update(disable=None, leave=False)
            super().__init__(*args, **kwargs)
            stack.callback(self.close)

        def display(self, msg: str | None = None, pos: int | None = None) -> Any:
            is_due = time.monotonic() - start_time >= PROGRESS_DELAY_SECONDS
            return is_due and self.n > 0 and super().display(msg, pos)

    with contextlib.ExitStack() as stack:
        yield TransientBar


def read_json(path: Path, default: Any = None) -> Any:
    """Returns the parsed file, or `default` if that is given and the file does not exist."""
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a configuration file") from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
