"""The backend-independent tensor type, and helpers that reshape and gather."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from keras import ops

Tensor: TypeAlias = Any
"""A tensor of the Keras backend, or anything that converts to one."""


def flatten_to_rows(values: Tensor) -> Tensor:
    return ops.reshape(values, [-1, ops.shape(values)[-1]])


def reshape_with_inferred_dim(x: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Reshapes `x` to `shape`, with -1 for the dynamic size if there is exactly one.

    Reading and packing that size takes three more ops, and a decoding step reshapes dozens of
    times.
    """
    static_sizes = [size for size in shape if isinstance(size, int)]
    if len(static_sizes) == len(shape) - 1 and min(static_sizes, default=1) > 0:
        shape = [size if isinstance(size, int) else -1 for size in shape]
    return ops.reshape(x, tuple(shape))


def gather_positions(values: Tensor, positions: Tensor) -> Tensor:
    """Gathers `positions [batch, count]` of `values [batch, time, width]` along the time axis."""
    batch_size, sequence_length, width = ops.shape(values)
    flat_indices = ops.arange(batch_size)[:, None] * sequence_length + positions
    return ops.take(ops.reshape(values, (-1, width)), flat_indices, axis=0)
