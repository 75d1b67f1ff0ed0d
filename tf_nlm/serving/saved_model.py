"""Writes a model in the versioned layout that TF Serving polls."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tf_nlm.common.atomic_files import (
    DISK_FULL_ERRNOS,
    commit_file,
    create_staging_path,
    to_local_path,
)
from tf_nlm.ops.dispatch import use_portable
from tf_nlm.serving.deployment import get_model_name
from tf_nlm.serving.signatures.base import MAX_TEXT_BYTES, ExportOptions, Signatures
from tf_nlm.serving.signatures.word_vectors import WordVectorSignatures
from tf_nlm.serving.warm_up import write_requests
from tf_nlm.vectors import WordVectors

if TYPE_CHECKING:
    from tf_nlm.tasks import NetworkTask


def export(
    model: "NetworkTask | WordVectors",
    base: str | os.PathLike[str],
    *,
    candidates: int = 10,
    max_results: int = 256,
    max_text_bytes: int = MAX_TEXT_BYTES,
    truncation: bool = False,
    **options: Any,
) -> Path:
    """Writes the next version, starting at `base/1`.

    The SavedModel contains only built-in ops. Its signatures take a vector of strings, which are
    texts or file contents, and `serving_default` runs the task's main method. The directory also
    contains a warm-up request for each signature.

    Args:
        model: A task with its tokenizer, or word vectors.
        base: The server's model base directory.
        candidates: How many tokens `next_token`, a masked language model or word vectors return.
        max_results: The width of a tagger's or a detector's outputs. A row with more entities or
            detections gets an error status.
        max_text_bytes: A longer text gets an error status.
        truncation: Whether an encoder truncates a text to `max_length` instead of windowing it.
        options: Generation options, as for `generate`, `translate`, `caption` or `transcribe`.

    Returns:
        The version directory.

    Raises:
        TypeError: If `model` is neither a task nor word vectors.
        ValueError: If an option is invalid or does not apply to `model`, a weight is not finite,
            or `base` contains a glob character.
        NotADirectoryError: If `base` is a file.
    """
    if not (isinstance(model, WordVectors) or hasattr(model, "get_signatures_class")):
        raise TypeError(
            f"`model` must be a model of tf_nlm.tasks or WordVectors, not {type(model).__name__}"
        )
    export_options = ExportOptions(candidates, max_results, max_text_bytes, truncation, options)
    _check_weights(model)
    base = to_local_path(base)
    if glob_match := re.search(r"[*?[]", str(base.absolute())):
        raise ValueError(
            f"cannot export to {base.absolute()}: TensorFlow reads the path as a glob pattern, and "
            f"cannot load a model from one that contains {glob_match[0]!r}"
        )
    if base.exists() and not base.is_dir():
        raise NotADirectoryError(f"{base} is a file; `base` must be a directory")
    module = _create_signatures(model, export_options)
    with create_staging_path(base / "next-version") as staging_directory, use_portable():
        save_options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(
                module, str(staging_directory), module.trace_signatures(), save_options
            )
            write_requests(
                staging_directory, get_model_name(base), module.create_warm_up_requests()
            )
        except (tf.errors.ResourceExhaustedError, tf.errors.OutOfRangeError) as error:
            error_number = next(
                (
                    error_number
                    for error_number in DISK_FULL_ERRNOS
                    if os.strerror(error_number) in error.message
                ),
                None,
            )
            if error_number is None:
                raise
            raise OSError(error_number, os.strerror(error_number)) from error
        while True:
            version_directory = _get_next_version_directory(base)
            try:
                commit_file(staging_directory, version_directory)
            except OSError:
                if not version_directory.exists():  # Otherwise another process created it.
                    raise
            else:
                return version_directory


def _check_weights(model: "NetworkTask | WordVectors") -> None:
    weights = (
        {"vectors": model.vectors} if isinstance(model, WordVectors) else model.get_stored_weights()
    )
    for name, weight in weights.items():
        values = np.asarray(weight)
        # In a vector of log probabilities or biases, negative infinity suppresses a token.
        is_valid = values < np.inf if values.ndim == 1 else np.isfinite(values)
        if not is_valid.all():
            raise ValueError(
                f"cannot export a model whose weight {name} holds NaN or infinity; its training "
                "probably diverged"
            )


def _create_signatures(model: "NetworkTask | WordVectors", options: ExportOptions) -> Signatures:
    signatures_class: Any = (
        WordVectorSignatures if isinstance(model, WordVectors) else model.get_signatures_class()
    )
    task_name = type(model).__name__
    if options.truncation and not signatures_class.supports_truncation:
        raise ValueError(f"`truncation` applies to the exports of encoders, not of a {task_name}")
    if options.generation_options and not signatures_class.supports_generation:
        raise ValueError(
            f"a {task_name} does not generate, so it takes no {min(options.generation_options)}; "
            "the valid options are candidates, max_results, max_text_bytes, truncation"
        )
    signatures: Signatures = signatures_class(model, options)
    return signatures


def _get_next_version_directory(base_directory: Path) -> Path:
    versions = [int(path.name) for path in base_directory.iterdir() if path.name.isdecimal()]
    return base_directory / str(max(versions, default=0) + 1)
