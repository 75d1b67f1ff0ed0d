"""Finds entries by name, without importing TensorFlow."""

import fnmatch
import os
import re
from pathlib import Path

from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.data.lines import READ_ERRORS, has_extension, open_file
from tf_nlm.zoo.importers import hub
from tf_nlm.zoo.manifest import CARD, MANIFEST, RECIPE, Manifest
from tf_nlm.zoo.model_directory import (
    COMMITTED,
    MODEL_FILES,
    get_current_directory,
    read_consistently,
    resolve_legacy_backup,
)

Location = str | os.PathLike[str]

MODEL_FILE_PATTERNS = (
    *(CARD, RECIPE, "*.json", "*.safetensors", "*.hdf5"),
    *("vocab.txt", "merges.txt", f"1_Pooling/{hub.CONFIG}"),
    *(f"{COMMITTED}/{name}" for name in MODEL_FILES),
)
ARPA_EXTENSIONS = ("arpa", "arpabo", "lm")
MAX_ARPA_PREAMBLE_BYTES = 2**20
_ARPA_HEADER = re.compile(rb"(?:\A\xef\xbb\xbf|\A|[\r\n])[ \t]*\\data\\[ \t]*[\r\n]", re.IGNORECASE)
_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")

_INSTALLED_DIRECTORY = Path(__file__).parent / "entries"
BUNDLED_DIRECTORY = (
    _INSTALLED_DIRECTORY if _INSTALLED_DIRECTORY.is_dir() else Path(__file__).parents[2] / "zoo"
)


def find_entries(required_file: str = MANIFEST) -> dict[str, Path]:
    """Returns the bundled entries and those under `$TF_NLM_ZOO`. The first of each name wins."""
    user_roots = filter(None, os.environ.get("TF_NLM_ZOO", "").split(os.pathsep))
    roots = [BUNDLED_DIRECTORY, *map(to_local_path, user_roots)]
    paths = (path.parent for root in reversed(roots) for path in root.glob(f"*/{required_file}"))
    return {directory.name: directory for directory in paths}


def names(pattern: str = "*", recipes: bool = False) -> list[str]:
    """Returns the sorted names of the zoo entries that match `pattern`.

    Args:
        pattern: A shell-style wildcard.
        recipes: Whether to list the entries with a recipe, some of which have no weights.

    >>> names("rnnlm-*")
    ['rnnlm-ptb']
    """
    return sorted(fnmatch.filter(find_entries(RECIPE if recipes else MANIFEST), pattern))


def resolve_model_path(model: Location, holding: str = MANIFEST) -> Path:
    """Returns the directory with the current files of `model`, an entry name or a path."""
    return get_current_directory(find_directory(model, holding))


def find_directory(model: Location, required_file: str = MANIFEST) -> Path:
    """Returns the directory of an entry name or a path. An ambiguous name raises `ValueError`."""
    if str(model).startswith(hub.URI_PREFIX):
        raise ValueError(f"{model} is not a model directory; create one with zoo.load and zoo.save")
    path, entries = resolve_legacy_backup(to_local_path(model)), find_entries(required_file)
    if isinstance(model, str) and model in entries:
        is_model = (path / required_file).exists() or (path / hub.CONFIG).exists()
        if is_model and not path.samefile(entries[model]):
            raise ValueError(
                f"{model} is both a zoo entry and a directory here; write ./{model} for the "
                f"directory, or {entries[model]} for the entry"
            )
        entry = entries[model]
        return entry if entry.parent == BUNDLED_DIRECTORY else _validate_links(entry)
    if path.is_dir():
        return _validate_links(path)
    if path.exists():
        hint = "word vectors load from a .txt, .vec or .bin file, and ARPA has a \\data\\ line"
        hint = "open it with keras.saving.load_model" if path.suffix == ".keras" else hint
        raise NotADirectoryError(f"{path} is a file, not a model directory; {hint}")
    if str(model) != path.name or not isinstance(model, str):
        hint = ""
        if isinstance(model, str) and _HUB_REPOSITORY.fullmatch(model):
            hint = f"; for a Hugging Face repository, write {hub.URI_PREFIX}{model}"
        raise FileNotFoundError(f"{path}: no such directory{hint}")
    if model in find_entries(RECIPE):
        raise ValueError(f"{model} is a recipe with no weights; run tf-nlm train {model} --out DIR")
    raise create_unknown_name_error(
        "recipe" if required_file == RECIPE else "model", model, entries
    )


def is_arpa(path: Location) -> bool:
    """Whether the name has the extension that only ARPA files have."""
    return has_extension(path, "arpa")


def is_arpa_source(model: Location) -> bool:
    """Whether `model` is a file with the ARPA header, or has an ARPA extension."""
    if str(model).startswith(hub.URI_PREFIX) or (
        isinstance(model, str) and model in find_entries()
    ):
        return False
    path = to_local_path(model)
    if not path.is_file():
        return is_arpa(path) and not path.is_dir()
    if has_extension(path, *ARPA_EXTENSIONS):
        return True
    try:
        with open_file(path, "rb") as file:
            return _ARPA_HEADER.search(file.read(MAX_ARPA_PREAMBLE_BYTES)) is not None
    except READ_ERRORS:  # The reader of its own format reports that.
        return False


def is_vector_file(path: Location) -> bool:
    is_directory = str(path).startswith(hub.URI_PREFIX) or to_local_path(path).is_dir()
    return has_extension(path, "txt", "vec", "bin") and not is_directory


def _validate_links(directory: Path) -> Path:
    """Rejects links out of `directory`, which could expose any file, except to Hub `blobs`."""
    root = directory.resolve()
    blobs = [x.parent / "blobs" for x in root.parents if x.name == "snapshots"]
    for path in (path for pattern in MODEL_FILE_PATTERNS for path in directory.glob(pattern)):
        if not any(map(path.resolve().is_relative_to, [root, *blobs])):
            raise ValueError(
                f"{path} is a link to a file outside its directory, which is not read; if you "
                "trust it, copy the directory with cp -rL"
            )
    return directory


def info(model: Location) -> Manifest:
    """Returns the manifest of a model: its network, size and measured scores.

    Args:
        model: The name of a zoo entry, or the path of a model directory.

    Raises:
        ValueError: If the name is unknown or ambiguous, or the manifest is corrupt.
        FileNotFoundError: If the path is not a model directory.
    """
    return read_consistently(find_directory(model), Manifest.read)
