"""Stacked recurrent layers."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.layers.cells import State
from tf_nlm.layers.dropout import create_sequence_dropout
from tf_nlm.layers.recurrent import Recurrent
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class RecurrentStack(keras.layers.Layer):
    """Maps `[batch, time, features]` to the top layer's outputs and every layer's final state.

    Args:
        cell: A name in `CELLS`.
        widths: The number of units in each layer, from the bottom up.
        dropout: The dropout rate between layers.
        locked_dropout: Whether `dropout` uses the same mask at every time step.
        residual: Whether a layer's input is added to its output when their sizes match.
        bidirectional: Whether each layer also runs backward. The two outputs are concatenated.
        weight_dropout, state_dropout, cell_options: See `Recurrent`.

    >>> outputs, state = RecurrentStack("gru", [8, 8], bidirectional=True)(ops.ones((2, 5, 3)))
    >>> tuple(outputs.shape), len(state)
    ((2, 5, 16), 4)
    """

    def __init__(
        self,
        cell: str,
        widths: Sequence[int],
        dropout: float = 0.0,
        locked_dropout: bool = True,
        residual: bool = False,
        bidirectional: bool = False,
        weight_dropout: float = 0.0,
        state_dropout: float = 0.0,
        cell_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy

        def create_layers() -> list[Recurrent]:
            options = (weight_dropout, cell_options, state_dropout)
            return [Recurrent(cell, width, *options, dtype=policy) for width in widths]

        self.residual = residual
        self.forwards = create_layers()
        self.backwards = create_layers() if bidirectional else []
        self.dropouts = [
            create_sequence_dropout(dropout, locked_dropout, policy) for _ in widths[1:]
        ]

    @property
    def output_width(self) -> int:
        """The output size of the top layer, summed over both directions."""
        return int(self.forwards[-1].cell.output_size) * (2 if self.backwards else 1)

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        feature_count = inputs_shape[-1]
        for level in self._group_layers_by_depth():
            for layer in level:
                layer.build((None, None, feature_count))
            feature_count = sum(layer.cell.output_size for layer in level)

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        """Returns the zero states of all layers as a flat list, from the bottom up."""
        layers = itertools.chain(*self._group_layers_by_depth())
        return [tensor for layer in layers for tensor in layer.initial_state(batch_size)]

    def call(
        self,
        inputs: Tensor,
        state: State | None = None,
        mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the outputs and the final state. Steps where `mask` is false keep the state."""
        state_tensors = iter(self.initial_state(ops.shape(inputs)[0]) if state is None else state)
        new_state: list[Tensor] = []

        def run_layer(layer: Recurrent, x: Tensor, mask: Tensor | None) -> Tensor:
            layer_state = list(itertools.islice(state_tensors, len(layer.cell.state_size)))
            outputs, layer_state = layer(x, layer_state, mask=mask, training=training)
            new_state.extend(layer_state)
            return outputs

        x = inputs
        for index, (forward, *backward) in enumerate(self._group_layers_by_depth()):
            layer_inputs = self.dropouts[index - 1](x, training=training) if index else x
            outputs = run_layer(forward, layer_inputs, mask)
            if backward:
                flipped_mask = None if mask is None else ops.flip(mask, 1)
                backward_outputs = run_layer(backward[0], ops.flip(layer_inputs, 1), flipped_mask)
                outputs = ops.concatenate([outputs, ops.flip(backward_outputs, 1)], axis=-1)
            x = x + outputs if self.residual and x.shape[-1] == outputs.shape[-1] else outputs
        return x, new_state

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> list[Tensor | None]:
        layers = itertools.chain(*self._group_layers_by_depth())
        return [previous_mask, *(None for layer in layers for _ in layer.cell.state_size)]

    def _group_layers_by_depth(self) -> list[list[Recurrent]]:
        return [[layer, *self.backwards[i : i + 1]] for i, layer in enumerate(self.forwards)]
