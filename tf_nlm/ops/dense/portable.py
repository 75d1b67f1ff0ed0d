"""The dense layer and layer normalization in built-in ops."""

import functools
from collections.abc import Callable

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor, reshape_with_inferred_dim

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "relu": ops.relu,
    "tanh": ops.tanh,
    "gelu": lambda x: x * (0.5 + 0.5 * ops.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(ops.gelu, approximate=True),
}


def standardize(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns `x` normalized on its last axis, in float32 or wider, and the inverse deviation."""
    x = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    centered = x - ops.mean(x, -1, keepdims=True)
    inverse_std = ops.rsqrt(ops.mean(centered * centered, -1, keepdims=True) + epsilon)
    return centered * inverse_std, inverse_std


def dense(
    x: Tensor, kernel: Tensor, bias: Tensor | None, activation: str, is_transposed: bool
) -> Tensor:
    # Flattened, because a batched product would read `kernel` once for each batch element.
    rows = ops.reshape(x, (-1, kernel.shape[is_transposed]))
    if is_transposed and all(size == 1 for size in x.shape[1:-1]):
        # A decoding step has few rows, for which a CPU is much faster with this operand order.
        rows = ops.transpose(ops.matmul(kernel, ops.transpose(rows)))
    else:
        rows = ops.matmul(rows, ops.transpose(kernel) if is_transposed else kernel)
    # TensorFlow fuses `ops.add` of a bias with the product.
    rows = ACTIVATIONS[activation](rows if bias is None else ops.add(rows, bias))
    return reshape_with_inferred_dim(rows, (*ops.shape(x)[:-1], kernel.shape[not is_transposed]))


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return ops.cast(ops.add(standardize(x, epsilon)[0] * gamma, beta), x.dtype)
