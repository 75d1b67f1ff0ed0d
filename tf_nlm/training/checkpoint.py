"""The state of an unfinished run, in one file that is replaced atomically."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tf_nlm.common.atomic_files import remove_abandoned_staging
from tf_nlm.zoo.model_directory import CHECKPOINT
from tf_nlm.zoo.output_directory import OutputDirectory
from tf_nlm.zoo.weights import ArrayFile, Arrays, assign_weights, get_weight_values, write_arrays

FORMAT_VERSION = "1"
BEST_PREFIX, AVERAGE_PREFIX = "best/", "average/"


@dataclass
class TrainerState:
    step: int = 0
    seconds: float = 0.0
    log_size: int = 0
    valid_scores: list[float] = field(default_factory=list)
    """The validation score of each finished epoch."""
    best: Arrays = field(default_factory=dict)
    """The weights of the epoch with the best validation score."""
    average: Arrays = field(default_factory=dict)
    """The mean of the weights at the ends of the averaged epochs so far."""


def find_checkpoint(directory: Path) -> Path:
    """Returns the path of a run's checkpoint, which need not exist."""
    path, legacy_path = directory / CHECKPOINT, _get_legacy_path(directory)
    return legacy_path if not path.exists() and legacy_path.is_file() else path


def _get_legacy_path(directory: Path) -> Path:
    """Earlier releases wrote the checkpoint beside the output directory."""
    return directory.parent / f"{directory.name}.checkpoint"


class Checkpoint:
    """A run's checkpoint file. `fingerprint` identifies the recipe and data, and must match."""

    def __init__(self, output: OutputDirectory, fingerprint: str) -> None:
        self.output = output
        self.fingerprint = fingerprint
        # A resumed run must train the same tokenizer, and checkpoints without `nfc` had no NFC.
        self.nfc = not self.path.exists() or self.open_file(self.path).metadata.get("nfc") == "true"

    @property
    def path(self) -> Path:
        return find_checkpoint(self.output.path)

    def open_file(self, path: Path) -> ArrayFile:
        """Raises `ValueError` unless `path` is a checkpoint of this run."""
        file = ArrayFile(path)
        if "fingerprint" not in file.metadata:
            raise ValueError(f"{path} is not a training checkpoint")
        if (version := file.metadata.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this tf_nlm reads "
                f"{FORMAT_VERSION}; upgrade tf_nlm"
            )
        if file.metadata["fingerprint"] != self.fingerprint:
            raise ValueError(
                f"{path} is from a run with another recipe or other text; repeat that command "
                "to resume it, or choose another output directory"
            )
        return file

    def read(self) -> tuple[TrainerState, Arrays]:
        file = self.open_file(self.path)
        arrays = file.read_arrays()
        trainer_state = TrainerState(
            **json.loads(file.metadata["progress"]),
            best=_select_by_prefix(BEST_PREFIX, arrays),
            average=_select_by_prefix(AVERAGE_PREFIX, arrays),
        )
        variables = {
            key: x for key, x in arrays.items() if not key.startswith((BEST_PREFIX, AVERAGE_PREFIX))
        }
        return trainer_state, variables

    def restore(self, model: Any) -> TrainerState:
        """Restores the variables of `model` and its optimizer, and returns the trainer state."""
        trainer_state, arrays = self.read()
        assign_weights(_get_variables(model), arrays, self.path)
        return trainer_state

    def save(self, model: Any, trainer_state: TrainerState) -> None:
        arrays = get_weight_values(_get_variables(model))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FloatingPointError("a weight is not finite")
        self.write(arrays, trainer_state)

    def write(self, arrays: Arrays, trainer_state: TrainerState) -> None:
        arrays, fields = dict(arrays), dict(vars(trainer_state))
        for prefix in (BEST_PREFIX, AVERAGE_PREFIX):
            arrays |= {prefix + name: array for name, array in fields.pop(prefix[:-1]).items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "nfc": json.dumps(self.nfc),
            "progress": json.dumps(fields),
        }
        with self.output.write_file(CHECKPOINT) as staging_path:
            write_arrays(staging_path, arrays, metadata)
        self._remove_legacy_file()

    def remove(self) -> None:
        self._remove_legacy_file()
        (self.output.path / CHECKPOINT).unlink(missing_ok=True)

    def _remove_legacy_file(self) -> None:
        path = _get_legacy_path(self.output.path)
        with contextlib.suppress(OSError, ValueError):  # Missing, read-only, or not this run's.
            self.open_file(path)
            path.unlink()
            remove_abandoned_staging(path)


def _select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _get_variables(model: Any) -> dict[str, Any]:
    """Returns the weights, seed states, recurrent state and optimizer variables by name."""
    groups = {"model": model.variables, "optimizer": model.optimizer.variables}
    return {
        f"{name}/{i}": variable
        for name, group in groups.items()
        for i, variable in enumerate(group)
    }
