"""Locks a run's output directory and validates its existing contents."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tf_nlm.training.checkpoint import Checkpoint, find_checkpoint
from tf_nlm.zoo.manifest import FINISHED, UNFINISHED, Manifest
from tf_nlm.zoo.output_directory import OutputDirectory


@contextlib.contextmanager
def open_output(path: Path, is_chief: bool = True) -> Iterator[OutputDirectory]:
    """Locks and checks the directory for a run. Workers other than the chief only read it."""
    output = OutputDirectory(path)
    with contextlib.ExitStack() as stack:
        if is_chief and not _is_finished_and_read_only(output):
            stack.enter_context(output.lock())
            output.check_available(overwrite=True)
        manifest = output.read_manifest()
        if manifest and not manifest.training.keys() & {FINISHED, UNFINISHED}:
            raise _create_other_model_error(output)
        try:
            yield output
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(_describe_resumption(output))
            raise


def open_checkpoint(output: OutputDirectory, inputs: list[Any]) -> Checkpoint:
    """Returns the checkpoint of the run that `inputs`, which are JSON values, determine.

    Raises:
        ValueError: If the directory has another run's checkpoint.
    """
    fingerprint = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    return Checkpoint(output, fingerprint)


def read_finished_manifest(checkpoint: Checkpoint) -> Manifest | None:
    """Returns the manifest if the run has finished, and then removes any remaining checkpoint.

    Raises:
        FileExistsError: If the directory holds another run's model.
    """
    manifest = checkpoint.output.read_manifest()
    if manifest is None:
        return None
    if checkpoint.fingerprint not in map(manifest.training.get, (FINISHED, UNFINISHED)):
        raise _create_other_model_error(checkpoint.output)
    if FINISHED not in manifest.training:
        return None
    if checkpoint.output.is_locked:
        checkpoint.remove()
    return manifest


def _is_finished_and_read_only(output: OutputDirectory) -> bool:
    """Repeating a finished run writes nothing, so it needs no lock."""
    if not output.path.is_dir() or os.access(output.path, os.W_OK):
        return False
    manifest = output.read_manifest()
    return manifest is not None and FINISHED in manifest.training


def _describe_resumption(output: OutputDirectory) -> str:
    if (path := find_checkpoint(output.path)).exists():
        return f"run the same command again to resume from {path}"
    return "there is no checkpoint to resume from yet, so the same command starts from step 0"


def _create_other_model_error(output: OutputDirectory) -> FileExistsError:
    return FileExistsError(
        f"{output.path} holds another model already; choose another output directory"
    )
