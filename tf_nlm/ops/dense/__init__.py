"""The dense layer and layer normalization. Float32 on a CPU runs the native kernels."""

from tf_nlm.ops import dispatch
from tf_nlm.ops.dense import portable
from tf_nlm.ops.tensors import Tensor


def dense(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    activation: str = "linear",
    is_transposed: bool = False,
) -> Tensor:
    """Computes `activation(x @ kernel + bias)`, with `kernel.T` if `is_transposed`."""
    if dispatch.can_use_cpu_kernel(x):
        from tf_nlm.ops.dense import native

        return native.dense(x, kernel, bias, activation, is_transposed)
    return portable.dense(x, kernel, bias, activation, is_transposed)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    """Normalizes the last axis to mean 0 and variance 1, then applies `gamma` and `beta`."""
    if dispatch.can_use_cpu_kernel(x):
        from tf_nlm.ops.dense import native

        return native.layer_norm(x, gamma, beta, epsilon)
    return portable.layer_norm(x, gamma, beta, epsilon)
