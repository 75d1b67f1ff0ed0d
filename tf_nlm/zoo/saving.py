"""Writes a model as a model directory, or as an ARPA or word vector file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tf_nlm
from tf_nlm.common.atomic_files import compute_sha256, to_local_path
from tf_nlm.data.lines import has_extension
from tf_nlm.zoo.manifest import DOCUMENT_CHECKSUMS, TOKENIZER, VECTORS, WEIGHTS, Manifest
from tf_nlm.zoo.output_directory import OutputDirectory
from tf_nlm.zoo.registry import ARPA_EXTENSIONS, Location, is_arpa, is_vector_file

if TYPE_CHECKING:
    from tf_nlm.tasks import NetworkTask
    from tf_nlm.vectors import WordVectors
    from tf_nlm.zoo.weights import Arrays


def save(model: Any, folder: Location, *, overwrite: bool = False) -> Path:
    """Writes a model, losslessly and atomically, as a directory that `load` opens.

    Args:
        model: A model of `tf_nlm.tasks`, or `WordVectors`.
        folder: A path or `file://` URI. To a name that ends in `.arpa`, `.arpabo` or `.lm`, an
            n-gram model is written as ARPA, and word vectors are written as a file to one that ends
            in `.txt`, `.vec` or `.bin`.
        overwrite: Whether to replace an existing model, with the card and recipe that tf_nlm wrote
            for it. The user's files in its directory are kept.

    Returns:
        The path that was written.

    Raises:
        FileExistsError: If `folder` holds other files and no model, or a model and `overwrite` is
            false.
        TypeError: If `model` is neither a task nor `WordVectors`.
        ValueError: If the format that the extension selects cannot store `model`.
        BlockingIOError: If a training run or another save is writing to `folder`.
    """
    from tf_nlm.zoo.weights import get_weight_values

    path = to_local_path(folder)
    is_word_vectors = isinstance(model, tf_nlm.vectors.WordVectors)
    if not is_word_vectors and not isinstance(model, tf_nlm.tasks.NetworkTask):
        raise TypeError(f"zoo.save takes a model of tf_nlm.tasks, not {type(model).__name__}")
    if is_arpa_target(model, path):
        from tf_nlm.zoo.arpa import write_arpa

        return write_arpa(model, path, overwrite=overwrite)
    if not is_vector_file(path):
        weights = (
            {"vectors": model.vectors}
            if is_word_vectors
            else get_weight_values(model.get_stored_weights())
        )
        output = OutputDirectory(path)
        with output.lock():
            write_model_directory(model, weights, output, overwrite)
    elif is_word_vectors:
        model.save(path, overwrite=overwrite)
    else:
        raise ValueError(f"{path} has a word vector extension; a model is saved as a directory")
    return path


def is_arpa_target(model: Any, location: Location) -> bool:
    """Whether `save` writes ARPA. For a neural model, `NAME.lm` is a directory."""
    path = to_local_path(location)
    if is_arpa(path) or path.is_dir() or not has_extension(path, *ARPA_EXTENSIONS):
        return is_arpa(path)
    return isinstance(getattr(model, "network", None), tf_nlm.models.NGram)


def write_model_directory(
    model: "NetworkTask | WordVectors",
    weights: "Arrays",
    output: OutputDirectory,
    overwrite: bool,
    documents: Mapping[str, str] | None = None,
    **manifest_fields: Any,
) -> None:
    """Writes `model` with `weights`, `documents` and manifest fields to the locked `output`."""
    from tf_nlm.zoo.weights import write_arrays

    tokenizer_config, fields = _serialize_model(model)
    fields |= manifest_fields
    output.check_available(overwrite)
    with output.write_model() as staging:
        write_arrays(staging / WEIGHTS, weights)
        texts = {TOKENIZER: json.dumps(tokenizer_config), **(documents or {})}
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8")
        if documents:
            document_checksums = {name: compute_sha256(staging / name) for name in documents}
            fields["training"] = {**fields["training"], DOCUMENT_CHECKSUMS: document_checksums}
        checksums = {name: compute_sha256(staging / name) for name in (TOKENIZER, WEIGHTS)}
        Manifest(checksums=checksums, **fields).write(staging)


def _serialize_model(model: "NetworkTask | WordVectors") -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the tokenizer config and the manifest fields of `model`."""
    if isinstance(model, tf_nlm.vectors.WordVectors):
        fields = {"task": {"name": VECTORS}, "network": {}, "parameters": model.vectors.size}
        return {"vocabulary": model.words}, fields

    from tf_nlm.models.registry import serialize_network
    from tf_nlm.tasks.registry import serialize_task
    from tf_nlm.text.registry import serialize_tokenizers

    return serialize_tokenizers(model.get_tokenizers()), {
        "task": serialize_task(model),
        "network": serialize_network(model.network),
        "parameters": model.count_params(),
    }
