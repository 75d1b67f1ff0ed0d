"""Runs a cell over time with the fastest implementation that the cell and the device support."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_choice
from tf_nlm.layers.cells import CELLS, LSTMCell, State
from tf_nlm.ops import dispatch
from tf_nlm.ops.lstm import lstm
from tf_nlm.ops.tensors import Tensor

OutputsAndState = tuple[Tensor, list[Tensor]]


@keras.saving.register_keras_serializable("tf_nlm")
class Recurrent(keras.layers.Layer):
    """One recurrent layer: maps `[batch, time, features]` to the outputs and the final state.

    Args:
        cell: A name in `CELLS`.
        width: The number of units.
        weight_dropout: The dropout rate of the recurrent matrix, with one mask per training call
            (Merity et al. 2018).
        cell_options: Additional arguments of the cell's class.
        state_dropout: The dropout rate of the state before the recurrent matmul, with one mask per
            sequence and training call (Gal and Ghahramani 2016).

    Raises:
        ValueError: If `cell` is unknown.

    >>> outputs, state = Recurrent("lstm", 8)(ops.ones((2, 5, 3)))
    >>> tuple(outputs.shape), len(state)
    ((2, 5, 8), 2)
    """

    def __init__(
        self,
        cell: str,
        width: int,
        weight_dropout: float = 0.0,
        cell_options: dict[str, Any] | None = None,
        state_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("cell", cell, list(CELLS))
        policy = self.dtype_policy
        self.cell = CELLS[cell](width, dtype=policy, **(cell_options or {}))
        self.projection = keras.layers.Dense(self.cell.gates * width, dtype=policy)
        self.weight_dropout = keras.layers.Dropout(weight_dropout, dtype=policy)
        self.state_dropout = keras.layers.Dropout(state_dropout, dtype=policy)
        self._loop = keras.layers.RNN(
            self.cell, return_sequences=True, return_state=True, dtype=policy
        )
        self._loop.supports_masking = True  # Keras warns unless this is set explicitly.
        self._is_plain_lstm = isinstance(self.cell, LSTMCell) and self.cell.is_plain
        self._cudnn: Callable[..., Any] | None = None

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        self.projection.build(inputs_shape)
        if self._is_plain_lstm and dispatch.has_gpu():
            # Keras's LSTM dispatches to cuDNN on every backend. It runs on this layer's weights and
            # is held only by a closure, so that its own weights are neither trained nor saved.
            keras_lstm = keras.layers.LSTM(
                self.cell.width,
                recurrent_initializer="zeros",
                return_sequences=True,
                return_state=True,
                dtype=self.dtype_policy,
            )
            keras_lstm.build((None, None, inputs_shape[-1]))
            self._cudnn = lambda weights, *inputs: keras_lstm.stateless_call(
                weights, keras_lstm.non_trainable_variables, *inputs
            )[0]
            self.supports_jit = keras_lstm.supports_jit

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        """Returns a zero state for `batch_size` sequences."""
        return [ops.zeros((batch_size, size), self.compute_dtype) for size in self.cell.state_size]

    def call(
        self,
        inputs: Tensor,
        state: State | None = None,
        mask: Tensor | None = None,
        training: bool = False,
    ) -> OutputsAndState:
        """Returns the outputs and the final state. Steps where `mask` is false keep the state."""
        state = self.initial_state(ops.shape(inputs)[0]) if state is None else list(state)
        kernel = ops.convert_to_tensor(self.cell.recurrent_kernel)
        kernel = self.weight_dropout(kernel, training=training)
        state_mask = None
        if training and self.state_dropout.rate:
            state_mask = self.state_dropout(ops.ones_like(state[0]), training=True)
        recur = self.cell.create_recurrent_matmul(kernel, state_mask)

        if inputs.shape[1] == 1 and mask is None:  # A decoding step skips the loop's overhead.
            state = self.cell.step(self.projection(inputs[:, 0]), state, recur)
            return state[0][:, None], state

        def run_cell_loop() -> OutputsAndState:
            # Keras's loop passes a cell only its input and state, so `recur` is an attribute.
            self.cell.recur = recur
            try:
                outputs, *new_state = self._loop(self.projection(inputs), state, mask=mask)
            finally:
                self.cell.recur = None
            return outputs, new_state

        if not self._is_plain_lstm or state_mask is not None:
            return run_cell_loop()
        if self._cudnn and mask is None and not dispatch.requires_builtin_ops():
            weights = [self.projection.kernel, kernel, self.projection.bias]
            outputs, *state = self._cudnn(weights, inputs, state)
            return outputs, state
        return lstm(inputs, self.projection, kernel, state, mask, run_cell_loop)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> list[Tensor | None]:
        return [previous_mask, *[None] * len(self.cell.state_size)]
