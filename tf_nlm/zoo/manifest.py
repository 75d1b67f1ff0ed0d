"""The files of a model directory, and the manifest that describes them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tf_nlm.common.atomic_files import compute_sha256

FORMAT_VERSION = 1

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "weights.safetensors"
RECIPE = "recipe.toml"
CARD = "README.md"

ENCODER = "encoder."
"""The prefix of the encoder's weight names in an encoder-decoder."""
VECTORS = "WordVectors"
"""The task of a directory that holds word vectors and no Keras model."""
FINISHED, UNFINISHED = "fingerprint", "unfinished"
"""The keys in `training` of the fingerprint of a finished and of an unfinished run."""
DOCUMENT_CHECKSUMS = "document_checksums"
"""The key in `training` of the checksums of the card and the recipe, as they were written."""
MAX_JSON_DEPTH = 32


@dataclass(frozen=True)
class Manifest:
    """The contents of a model directory, and the scores measured on its weights."""

    task: dict[str, Any]
    network: dict[str, Any]
    parameters: int
    checksums: dict[str, str]
    description: str = ""
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    counted_from: str = ""
    """For an n-gram model that comes without its tables, the data set to count them from."""
    imported_from: str = ""
    """For an entry that comes without weights, their URI on the Hugging Face Hub."""
    encoder_from: str = ""
    """For an entry that comes without its encoder's weights, their URI on the Hugging Face Hub."""

    def write(self, directory: Path) -> None:
        """Writes `manifest.json` to `directory`."""
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2)
        (directory / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        """Reads the manifest of `directory`, or raises `FileNotFoundError` or `ValueError`."""
        path = directory / MANIFEST
        if not path.is_file():
            raise FileNotFoundError(f"{directory} is not a model directory: it has no {MANIFEST}")
        values = read_json_object(path)
        try:
            version = values.pop("format_version")
            if version <= FORMAT_VERSION:
                for name in values.keys() & {"task", "network", "checksums", "scores", "training"}:
                    values[name] = dict(values[name])
                return cls(**values)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        raise ValueError(
            f"{directory} has format version {version}, and this tf_nlm reads up to "
            f"{FORMAT_VERSION}; upgrade tf_nlm"
        )

    def get_verified_path(self, directory: Path, name: str) -> Path:
        """Returns the path of the file `name`, or raises `ValueError` if its checksum differs."""
        path = directory / name
        if not path.is_file():
            raise FileNotFoundError(f"{directory} is damaged: {name} is missing")
        if compute_sha256(path) != self.checksums.get(name):
            raise ValueError(f"{path} is damaged: its checksum differs from that in {MANIFEST}")
        return path


def read_json_object(path: Path) -> dict[str, Any]:
    """Raises `ValueError` unless the file is a JSON object of at most `MAX_JSON_DEPTH` levels."""
    depth_error = ValueError(f"{path} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        root = json.loads(path.read_bytes())
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(root, dict):
        raise ValueError(f"{path} is damaged: expected a JSON object, not {type(root).__name__}")
    containers: list[Any] = [root]
    for _ in range(MAX_JSON_DEPTH):
        children = (x.values() if isinstance(x, dict) else x for x in containers)
        containers = [x for values in children for x in values if isinstance(x, (dict, list))]
    if containers:
        raise depth_error
    return root


def format_score(score: float) -> str:
    """Formats a count, a fraction or a perplexity.

    >>> format_score(82430), format_score(0.91234), format_score(87.123)
    ('82430', '0.9123', '87.12')
    """
    return str(score) if isinstance(score, int) else f"{score:.{4 if score <= 1 else 2}f}"
