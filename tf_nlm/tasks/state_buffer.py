"""The recurrent state kept between batches in truncated backpropagation through time."""

from collections.abc import Sequence

import keras
from keras import ops

from tf_nlm.distribute import collectives
from tf_nlm.ops.tensors import Tensor


class RecurrentStateBuffer:
    """Stores each row's last state, and the index of the window that may continue from it.

    Any other window starts from the initial state, so shuffled or skipped batches never get a wrong
    state. Compiled steps need variables of fixed shape, so smaller batches use the leading rows.
    """

    def __init__(self, initial_state: Sequence[Tensor], rows: int) -> None:
        self.rows = rows
        self.variables = [
            keras.Variable("zeros", (rows, *part.shape[1:]), part.dtype, trainable=False)
            for part in (ops.zeros((1,), "int32"), *initial_state)
        ]

    def read(self, rows: Tensor, windows: Tensor, initial_state: Sequence[Tensor]) -> list[Tensor]:
        """Returns the stored state where `windows` is consecutive, else `initial_state`."""
        if (windows.shape[0] or 0) > self.rows:
            raise ValueError(
                f"pass a dataset of {windows.shape[0]} rows to make_room_for before you step "
                "through it"
            )
        expected_windows, *stored_state = (
            ops.take(variable, rows, axis=0) for variable in self.variables
        )
        is_consecutive = ops.logical_and(windows > 0, windows == expected_windows)
        return [
            _select_rows(is_consecutive, stored, initial)
            for stored, initial in zip(stored_state, initial_state, strict=True)
        ]

    def write(self, rows: Tensor, windows: Tensor, state: Sequence[Tensor]) -> None:
        """Stores `state` at `rows`, for the windows that follow `windows`."""
        for variable, part in zip(self.variables, (windows + 1, *state), strict=True):
            variable.assign(ops.scatter_update(variable, rows[:, None], ops.stop_gradient(part)))

    def synchronize_replicas(self, rows: Tensor) -> None:
        """Shares each replica's `rows` with the others, so that any one can write a checkpoint."""
        is_local = ops.any(ops.arange(self.rows)[:, None] == rows, axis=1)
        for variable in self.variables:
            variable.assign(
                collectives.all_reduce_sum(
                    _select_rows(is_local, variable, ops.zeros_like(variable))
                )
            )

    def reset(self) -> None:
        """Makes every row start from the initial state."""
        self.variables[0].assign(ops.zeros((self.rows,), "int32"))


def _select_rows(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ops.where(ops.reshape(condition, (-1, *[1] * (len(y.shape) - 1))), x, y)
