"""Loads a model from any supported source. Keras is imported lazily, to keep listing fast."""

import contextlib
import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tf_nlm
from tf_nlm.common.atomic_files import compute_sha256, get_cache_directory, to_local_path
from tf_nlm.zoo.importers import hub
from tf_nlm.zoo.manifest import (
    ENCODER,
    MANIFEST,
    TOKENIZER,
    VECTORS,
    WEIGHTS,
    Manifest,
    read_json_object,
)
from tf_nlm.zoo.model_directory import read_consistently
from tf_nlm.zoo.registry import Location, find_directory, is_arpa_source, is_vector_file
from tf_nlm.zoo.saving import save

if TYPE_CHECKING:
    from tf_nlm.zoo.weights import ArrayFile, Arrays


@dataclass(frozen=True)
class _StoredModel:
    """The verified files of one version of a model directory."""

    directory: Path
    manifest: Manifest
    manifest_checksum: str
    tokenizer_config: dict[str, Any]
    weights: "ArrayFile | None"

    @classmethod
    def read(cls, directory: Path) -> "_StoredModel":
        from tf_nlm.zoo.weights import ArrayFile

        manifest, tokenizer_config, weights = Manifest.read(directory), {}, None
        if not manifest.imported_from:
            tokenizer_config = read_json_object(manifest.get_verified_path(directory, TOKENIZER))
            if not manifest.counted_from:
                weights = ArrayFile(manifest.get_verified_path(directory, WEIGHTS))
        return cls(
            directory, manifest, compute_sha256(directory / MANIFEST), tokenizer_config, weights
        )


def load(model: Location) -> Any:
    """Loads a model, without running any code from its files.

    Args:
        model: The name of a zoo entry, a directory from `save` or `tf-nlm train`,
            `hf://owner/name`, a Hugging Face or ELMo directory, an ARPA file, or a `.txt`, `.vec`
            or `.bin` file of word vectors.

    Returns:
        A model of `tf_nlm.tasks`, `WordVectors`, or a `tf_nlm.models.ResNet` for such a checkpoint.

    Raises:
        ValueError: If the name is unknown, a file is corrupt, or a setting is not supported.
        OSError: If a file is missing or a download fails.

    >>> load("rnnlm-ptb").tokenizer.tokenize("It didn't rise 12%.")
    ['it', 'did', "n't", 'rise', 'N', 'N']
    """
    if is_arpa_source(model):
        from tf_nlm.zoo.arpa import read_arpa

        return read_arpa(to_local_path(model))
    if is_vector_file(model):
        return tf_nlm.vectors.WordVectors.load(to_local_path(model))
    if is_external_format(model):
        return _import_model(model)
    stored = read_consistently(find_directory(model), _StoredModel.read)
    manifest = stored.manifest
    if manifest.imported_from:
        return _import_model(hub.URI_PREFIX + manifest.imported_from.removeprefix(hub.URI_PREFIX))
    if stored.weights is None:
        return _load_or_count_ngrams(stored)
    if manifest.task.get("name") == VECTORS:
        return _create_vectors(stored, stored.weights.read_arrays())

    from tf_nlm.layers.skip_initialization import skip_initialization
    from tf_nlm.layers.weight_names import get_named_weights
    from tf_nlm.zoo.weights import assign_weights, get_weight_values

    encoder_arrays = {}
    if manifest.encoder_from:
        encoder = _import_model(hub.URI_PREFIX + manifest.encoder_from.removeprefix(hub.URI_PREFIX))
        encoder_arrays = {
            ENCODER + k: x for k, x in get_weight_values(get_named_weights(encoder)).items()
        }
    shapes = stored.weights.shapes | {name: x.shape for name, x in encoder_arrays.items()}
    with skip_initialization():
        loaded = _create_untrained_model(stored, shapes)
    arrays = {**stored.weights.read_arrays(), **encoder_arrays}
    assign_weights(loaded.get_stored_weights(), arrays, stored.weights.path)
    loaded.network.is_pretrained = True
    return loaded


def _create_vectors(stored: _StoredModel, arrays: "Arrays") -> Any:
    try:
        return tf_nlm.vectors.WordVectors(
            stored.tokenizer_config["vocabulary"], arrays["vectors"], copy=False
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{stored.directory} is damaged: {error!r}") from error


def is_external_format(model: Location) -> bool:
    """Whether `model` is in the Hugging Face or ELMo format."""
    if str(model).startswith(hub.URI_PREFIX):
        return True
    directory = find_directory(model)
    marker_files = directory / hub.CONFIG, *directory.glob("*.hdf5")
    return not (directory / MANIFEST).exists() and any(map(Path.exists, marker_files))


def _import_model(model: Location) -> Any:
    from tf_nlm.zoo.importers import elmo, hugging_face

    if str(model).startswith(hub.URI_PREFIX):
        return hugging_face.read_uri(str(model))
    directory = to_local_path(model)
    if (directory / hub.CONFIG).exists():
        return hugging_face.read_directory(directory, directory)
    return elmo.read_directory(directory)


def _create_untrained_model(stored: _StoredModel, shapes: dict[str, tuple[int, ...]]) -> Any:
    from tf_nlm.models.registry import deserialize_network
    from tf_nlm.models.size_limits import enforce_stored_sizes
    from tf_nlm.tasks.registry import deserialize_task
    from tf_nlm.text.registry import deserialize_tokenizers

    try:
        tokenizers = deserialize_tokenizers(stored.tokenizer_config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{stored.directory / TOKENIZER} is damaged: {error!r}") from error
    manifest = stored.manifest
    with enforce_stored_sizes(manifest.network, shapes, stored.directory / WEIGHTS):
        return deserialize_task(manifest.task, deserialize_network(manifest.network), **tokenizers)


def _load_or_count_ngrams(stored: _StoredModel) -> Any:
    """Estimates and caches the n-gram tables, which are large and would disclose the corpus."""
    cache_path = _get_cache_path(stored.manifest_checksum, "models")
    if (cache_path / MANIFEST).exists():
        return load(cache_path)
    model = _create_untrained_model(stored, {})
    lines = tf_nlm.data.load(stored.manifest.counted_from, "train")
    model.adapt(lines)
    with contextlib.suppress(OSError):  # Another process was first, or the cache is read-only.
        save(model, cache_path)
    return model


def _get_cache_path(fingerprint: str, subdirectory: str) -> Path:
    return get_cache_directory() / subdirectory / f"{tf_nlm.__version__}-{fingerprint[:16]}"


def compute_fingerprint(model: Location) -> str:
    """Returns a checksum that changes whenever the stored model does."""
    if is_arpa_source(model) or is_vector_file(model):
        return compute_sha256(to_local_path(model))
    if not is_external_format(model):
        return read_consistently(find_directory(model), _hash_manifest)
    if str(model).startswith(hub.URI_PREFIX):
        parts = [hub.fetch_repository(str(model), with_weights=False).name]  # The commit.
    else:
        parts = [compute_sha256(x) for x in sorted(find_directory(model).iterdir()) if x.is_file()]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _hash_manifest(directory: Path) -> str:
    Manifest.read(directory)
    return compute_sha256(directory / MANIFEST)


def saved_model(model: Location) -> Path:
    """Returns the path of a model's SavedModel, which is exported into the cache on first use.

    Args:
        model: A name, path or URI that `load` accepts.
    """
    export_directory = _get_cache_path(compute_fingerprint(model), "saved_models")
    if not (export_directory / "1").exists():
        from tf_nlm.serving import export

        version = export(load(model), export_directory)
        if version != export_directory / "1":  # Another process was first.
            shutil.rmtree(version)
    return export_directory / "1"
