"""The state of a word vector trainer between epochs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tf_nlm.vectors.trainer_base import check_finite

_RANDOM_STATE = "random_state"


class EpochCheckpoint(Protocol):
    def load_epoch(self) -> tuple[int, Mapping[str, NDArray[Any]]]:
        """Returns the number of finished epochs, initially 0, and the arrays saved after them."""

    def save_epoch(self, epoch_count: int, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Stores `arrays` as the state after `epoch_count` epochs."""


class TrainerState:
    """The variables and random generator that determine the remaining epochs."""

    def __init__(
        self, variables: Sequence[Any], rng: np.random.Generator, checkpoint: EpochCheckpoint | None
    ) -> None:
        self._variables = {f"model/{index}": variable for index, variable in enumerate(variables)}
        self._generator = rng.bit_generator
        self._checkpoint = checkpoint

    def restore(self) -> int:
        """Loads the checkpoint, if any, and returns the number of finished epochs."""
        epoch_count, arrays = self._checkpoint.load_epoch() if self._checkpoint else (0, {})
        if epoch_count:
            for name, variable in self._variables.items():
                variable.assign(arrays[name])
            self._generator.state = json.loads(arrays[_RANDOM_STATE].tobytes())
        return epoch_count

    def save(self, epoch_count: int) -> None:
        if self._checkpoint is None:
            return
        arrays = {name: variable.numpy() for name, variable in self._variables.items()}
        for array in arrays.values():
            check_finite(array)
        arrays[_RANDOM_STATE] = np.frombuffer(json.dumps(self._generator.state).encode(), np.uint8)
        self._checkpoint.save_epoch(epoch_count, arrays)
