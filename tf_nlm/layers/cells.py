"""Recurrent cells, each of which computes one time step.

A cell receives a projected input, because `Recurrent` projects all time steps in one matmul.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from tf_nlm.common.validation import check_choice
from tf_nlm.ops.dense import dense
from tf_nlm.ops.tensors import Tensor

# All are bounded, so that the state cannot overflow at any sequence length.
ACTIVATIONS = ("tanh", "sigmoid", "relu6")
SLOW_TIME_CONSTANTS = (2, 50)
"""The minimum and maximum time constant of the slow units, in steps."""

State = Sequence[Tensor]
RecurrentMatmul = Callable[..., Tensor]
"""`recur(h, level=0)` multiplies `h` by the recurrent matrix, with the call's dropout applied."""


class Cell(keras.layers.Layer):
    """Base class of recurrent cells: maps a projected input and a state to the next state.

    Args:
        width: The number of units.
        state_size: The size of each state tensor. The first tensor is also the output.
        depth: The number of recurrent matrices, which are concatenated in `recurrent_kernel`.
    """

    gates: ClassVar[int]
    """The size of the projected input, as a multiple of `width`."""

    def __init__(
        self, width: int, state_size: Sequence[int], depth: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.depth = depth
        self.state_size = list(state_size)
        self.output_size = state_size[0]
        self.recur: RecurrentMatmul | None = None
        self.recurrent_kernel = self.add_matrix(
            "recurrent_kernel", (self.output_size, depth * self.gates * width)
        )

    def add_matrix(self, name: str, shape: tuple[int, int]) -> keras.Variable:
        """Adds and returns a weight that is initialized uniformly within `1 / sqrt(width)` of 0."""
        uniform = keras.initializers.RandomUniform(-(self.width**-0.5), self.width**-0.5)
        return self.add_weight(shape=shape, initializer=uniform, name=name)

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        """Computes one time step.

        Args:
            projected: The projected input `[batch, gates * width]`.
            state: The previous state.
            recur: The function from `create_recurrent_matmul`.

        Returns:
            The next state.
        """
        raise NotImplementedError

    def call(self, projected: Tensor, state: State) -> tuple[Tensor, list[Tensor]]:
        recur = self.recur or self.create_recurrent_matmul(self.recurrent_kernel)
        new_state = self.step(projected, state, recur)
        return new_state[0], new_state

    def create_recurrent_matmul(
        self, kernel: Tensor, state_mask: Tensor | None = None
    ) -> RecurrentMatmul:
        """Returns the `recur` argument of `step` for `kernel` and the dropout mask `state_mask`."""
        kernels = ops.split(kernel, self.depth, axis=1) if self.depth > 1 else [kernel]
        if state_mask is None:
            return lambda h, level=0: dense(h, kernels[level])
        return lambda h, level=0: dense(h * state_mask, kernels[level])


@keras.saving.register_keras_serializable("tf_nlm")
class ElmanCell(Cell):
    """Elman (1990), "Finding Structure in Time": `h[t] = f(x[t] U + h[t - 1] W + b)`.

    Slow units are the context units of Mikolov et al. (2015). Their pre-activation interpolates
    between their previous value and the standard pre-activation at a fixed ratio. This equals a
    dominant diagonal in `W` that weight decay and optimizer noise cannot reduce.

    Args:
        width: The number of units.
        activation: `"tanh"`, `"sigmoid"` or `"relu6"`.
        slow_fraction: The fraction of slow units.

    Raises:
        ValueError: If `activation` is unknown or `slow_fraction` is outside [0, 1].
    """

    gates = 1

    def __init__(
        self, width: int, activation: str = "tanh", slow_fraction: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(width, [width], **kwargs)
        check_choice("activation", activation, ACTIVATIONS)
        if not 0 <= slow_fraction <= 1:
            raise ValueError(f"slow_fraction must lie in [0, 1]. Received: {slow_fraction}")
        self.activation = keras.activations.get(activation)
        slow_count = int(width * slow_fraction)
        self.retention = np.pad(
            1 - 1 / np.geomspace(*SLOW_TIME_CONSTANTS, slow_count), (0, width - slow_count)
        )

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        pre_activations = projected + recur(state[0])
        if self.retention.any():
            retention = ops.cast(self.retention, pre_activations.dtype)
            pre_activations = retention * state[0] + (1 - retention) * pre_activations
        return [self.activation(pre_activations)]


@keras.saving.register_keras_serializable("tf_nlm")
class LSTMCell(Cell):
    """Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000).

    Args:
        width: The size of the cell state.
        projection: If set, the size to which the output is projected before it is fed back, so that
            a large cell state needs only a small recurrent matrix (Sak et al. 2014).
        cell_clip: The maximum absolute value of the cell state, or 0 for no clipping.
        projection_clip: The maximum absolute value of the output, or 0 for no clipping.
    """

    gates = 4

    def __init__(
        self,
        width: int,
        projection: int | None = None,
        cell_clip: float = 0.0,
        projection_clip: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(width, [projection or width, width], **kwargs)
        self.cell_clip = cell_clip
        self.projection_clip = projection_clip
        self.is_plain = not (projection or cell_clip or projection_clip)
        self.output_kernel = None
        if projection:
            self.output_kernel = self.add_matrix("output_kernel", (width, projection))

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        pre_activations = projected + recur(state[0])
        input_gate, forget_gate, candidate, output_gate = ops.split(pre_activations, 4, axis=-1)
        cell_state = ops.sigmoid(forget_gate) * state[1]
        cell_state = cell_state + ops.sigmoid(input_gate) * ops.tanh(candidate)
        cell_state = _clip_values(cell_state, self.cell_clip)
        output = ops.sigmoid(output_gate) * ops.tanh(cell_state)
        if self.output_kernel is not None:
            output = dense(output, self.output_kernel)
        return [_clip_values(output, self.projection_clip), cell_state]


@keras.saving.register_keras_serializable("tf_nlm")
class GRUCell(Cell):
    """Cho et al. (2014). As in cuDNN and Keras, the reset gate follows the recurrent matmul."""

    gates = 3

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(width, [width], **kwargs)
        self.past_bias = self.add_weight(shape=(width,), initializer="zeros", name="past_bias")

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        update, reset, candidate = ops.split(projected, 3, axis=-1)
        recurrent_update, recurrent_reset, recurrent_candidate = ops.split(
            recur(state[0]), 3, axis=-1
        )
        reset_gate = ops.sigmoid(reset + recurrent_reset)
        candidate = ops.tanh(candidate + reset_gate * (recurrent_candidate + self.past_bias))
        return [candidate + ops.sigmoid(update + recurrent_update) * (state[0] - candidate)]


@keras.saving.register_keras_serializable("tf_nlm")
class SimplifiedGRUCell(Cell):
    """A GRU with only an update gate, which interpolates between the state and an Elman step."""

    gates = 2

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(width, [width], **kwargs)

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        return [_apply_gated_update(state[0], projected + recur(state[0]))]


@keras.saving.register_keras_serializable("tf_nlm")
class HighwayCell(Cell):
    """Zilly et al. (2017): several gated updates per time step. Only the first receives the input.

    Gate biases start negative, so that initially the state passes through every update.

    Args:
        width: The number of units.
        depth: The number of gated updates per time step.
    """

    gates = 2

    def __init__(self, width: int, depth: int = 3, **kwargs: Any) -> None:
        super().__init__(width, [width], depth, **kwargs)
        initial_bias = np.repeat([-2.0, 0.0], width)
        self.biases = [
            self.add_weight(
                shape=initial_bias.shape,
                initializer=_create_constant_initializer(initial_bias),
                name="bias",
            )
            for _ in range(depth)
        ]

    def step(self, projected: Tensor, state: State, recur: RecurrentMatmul) -> list[Tensor]:
        (h,) = state
        for level, bias in enumerate(self.biases):
            pre_activations = recur(h, level) + bias
            h = _apply_gated_update(
                h, pre_activations + projected if level == 0 else pre_activations
            )
        return [h]


def _apply_gated_update(h: Tensor, pre_activations: Tensor) -> Tensor:
    update, candidate = ops.split(pre_activations, 2, axis=-1)
    return h + ops.sigmoid(update) * (ops.tanh(candidate) - h)


def _clip_values(x: Tensor, bound: float) -> Tensor:
    return ops.clip(x, -bound, bound) if bound else x


def _create_constant_initializer(values: Any) -> Callable[..., Tensor]:
    return lambda shape, dtype: ops.convert_to_tensor(values, dtype)


CELLS: dict[str, type[Cell]] = {
    "elman": ElmanCell,
    "lstm": LSTMCell,
    "gru": GRUCell,
    "simplified_gru": SimplifiedGRUCell,
    "highway": HighwayCell,
}
