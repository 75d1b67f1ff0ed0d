"""The LSTM loop. Float32 on a CPU runs the native kernel."""

from collections.abc import Callable, Sequence

import keras

from tf_nlm.ops import dispatch
from tf_nlm.ops.tensors import Tensor


def lstm(
    inputs: Tensor,
    projection: keras.layers.Dense,
    recurrent_kernel: Tensor,
    state: Sequence[Tensor],
    mask: Tensor | None,
    run_cell_loop: Callable[[], tuple[Tensor, list[Tensor]]],
) -> tuple[Tensor, list[Tensor]]:
    """Runs an LSTM over all time steps.

    Args:
        inputs: `[batch, time, input_width]`.
        projection: Maps `inputs` to the pre-activations of the four gates.
        recurrent_kernel: `[width, 4 * width]`.
        state: The initial hidden state and cell state.
        mask: `[batch, time]`, false where a row keeps its state.
        run_cell_loop: The fallback for other backends, dtypes and XLA: the loop that all
            recurrent cells share.

    Returns:
        The outputs `[batch, time, width]` and the final state.
    """
    if dispatch.is_exporting() and inputs.dtype == "float32":
        from tf_nlm.ops.lstm import portable

        weights = [projection.kernel, recurrent_kernel, projection.bias]
        return portable.block_lstm(inputs, weights, state, mask)
    if dispatch.can_use_cpu_kernel(inputs):
        from tf_nlm.ops.lstm import native

        return native.lstm(projection(inputs), recurrent_kernel, state, mask)
    return run_cell_loop()
