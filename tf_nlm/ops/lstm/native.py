"""The native LSTM op and its gradient."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_nlm.ops import library
from tf_nlm.ops.tensors import Tensor, flatten_to_rows


def lstm(
    projected_inputs: Tensor, kernel: Tensor, state: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Maps `projected_inputs [batch, time, 4 * width]` to the outputs and the final state."""
    ops = library.load().ops
    mask = (
        tf.ones(tf.shape(projected_inputs)[:2], tf.bool) if mask is None else tf.cast(mask, tf.bool)
    )

    @tf.custom_gradient
    def run_kernel(
        projected_inputs: Tensor, kernel: Tensor, hidden_state: Tensor, cell_state: Tensor
    ) -> Any:
        *results, gates, cell_states = ops.tf_nlm_lstm(
            projected_inputs, kernel, hidden_state, cell_state, mask
        )

        def compute_gradients(*grad_results: Tensor) -> list[Tensor]:
            grad_projected_inputs, *grad_state = ops.tf_nlm_lstm_grad(
                gates, kernel, hidden_state, cell_state, mask, cell_states, *grad_results
            )
            # One product for all steps, where a loop would read and write the matrix at each step.
            previous_outputs = tf.concat([hidden_state[:, None], results[0]], axis=1)[:, :-1]
            grad_kernel = tf.matmul(
                flatten_to_rows(previous_outputs),
                flatten_to_rows(grad_projected_inputs),
                transpose_a=True,
            )
            return [grad_projected_inputs, grad_kernel, *grad_state]

        return results, compute_gradients

    outputs, *final_state = run_kernel(
        *map(tf.convert_to_tensor, (projected_inputs, kernel, *state))
    )
    return outputs, final_state
