"""The public cross-entropy functions: validation, flattening and reduction."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_choice
from tf_nlm.ops import dispatch
from tf_nlm.ops.cross_entropy import portable
from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.tensors import Tensor, flatten_to_rows

REDUCTIONS = ("mean", "sum", "none")
GRADIENTS = ("exact", "sampled")


def softmax_cross_entropy(
    labels: Tensor,
    logits: Tensor,
    *,
    ignore_class: int = IGNORE,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes the cross-entropy of each token from its logits.

    Args:
        labels: Integers of any shape, each below the vocabulary size or equal to `ignore_class`.
        logits: `[..., vocabulary]`.
        ignore_class: The label of tokens whose loss and gradient are 0.
        label_smoothing: The fraction of the target that is spread uniformly over the vocabulary.
        z_loss: The weight of `logsumexp(logits) ** 2`, which keeps logits from drifting.

    Returns:
        The losses, with the shape of `labels`, in float32 or wider.

    Raises:
        TypeError: If `labels` are not integers or `logits` are not floating point.
        ValueError: If the shapes do not match or an option is out of range.

    >>> round(float(softmax_cross_entropy([0], [[1.0, 1.0]])[0]), 4)
    0.6931
    """
    options = CrossEntropyOptions(ignore_class, label_smoothing, z_loss)
    logits = _validate_floats("logits", logits)
    labels = _validate_labels(labels, "logits", logits)
    implementation = _select_implementation(logits)
    losses = implementation.compute_softmax_losses(
        ops.reshape(labels, [-1]), flatten_to_rows(logits), options
    )
    return ops.reshape(losses, ops.shape(labels))


def linear_cross_entropy(
    labels: Tensor,
    hidden: Tensor,
    table: Tensor,
    *,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    reduction: str = "mean",
    gradient: str = "exact",
    seed: int | keras.random.SeedGenerator | None = None,
    ignore_class: int = IGNORE,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """Computes the cross-entropy of `hidden @ table.T + bias` without materializing all logits.

    Args:
        labels: Integers of any shape, each below the vocabulary size or equal to `ignore_class`.
        hidden: `[..., width]`.
        table: `[vocabulary, width]`, the layout of an embedding matrix.
        bias: `[vocabulary]`.
        weights: A factor for each token's loss; anything that broadcasts to `labels`.
        reduction: `"mean"` divides the sum by the weight of the tokens that are not ignored, and
            is 0 if there are none. `"none"` gives each token's loss, and its gradient costs one
            more matrix product.
        gradient: `"sampled"` is sparse, unbiased and faster. The loss is exact either way.
        seed: For the sampled gradient, as in `keras.random`: an integer repeats the same sample.
        ignore_class, label_smoothing, z_loss: As in `softmax_cross_entropy`.

    Returns:
        A scalar, or with `reduction="none"` the weighted losses with the shape of `labels`.

    Raises:
        TypeError: If `labels` are not integers, or `hidden` or `table` is not floating point.
        ValueError: If the shapes do not match or an option is invalid.

    >>> round(float(linear_cross_entropy([0, -100], [[1.0], [2.0]], [[1.0], [1.0]])), 4)
    0.6931
    """
    options = CrossEntropyOptions(ignore_class, label_smoothing, z_loss)
    check_choice("reduction", reduction, REDUCTIONS)
    check_choice("gradient", gradient, GRADIENTS)
    hidden, table = _validate_floats("hidden", hidden), _validate_floats("table", table)
    labels = _validate_labels(labels, "hidden", hidden)
    _check_shape("table", table, [None, hidden.shape[-1]], "[vocabulary, width of hidden]")
    if table.shape[0] == 0:
        raise ValueError("table has no rows: the vocabulary is empty")

    dtype = keras.backend.result_type(hidden.dtype, "float32")
    bias = ops.zeros(ops.shape(table)[:1], dtype) if bias is None else ops.cast(bias, dtype)
    _check_shape("bias", bias, [table.shape[0]], "[vocabulary]")
    weights = compute_token_weights(labels, weights, ignore_class, dtype)
    if reduction == "mean":
        weights = ops.divide_no_nan(weights, ops.sum(weights))

    flat_labels, flat_weights = ops.reshape(labels, [-1]), ops.reshape(weights, [-1])
    uniform_samples = None
    if gradient == "sampled":
        uniform_samples = keras.random.uniform(ops.shape(flat_labels), dtype="float32", seed=seed)
    implementation = _select_implementation(hidden)
    # Reshaping also reads variables into tensors, which a custom gradient needs.
    arguments = (
        flat_labels,
        flatten_to_rows(hidden),
        flatten_to_rows(table),
        ops.reshape(bias, [-1]),
        options,
        uniform_samples,
    )
    if reduction == "none":
        losses = implementation.compute_linear_losses(*arguments)
        return ops.reshape(losses, ops.shape(labels)) * weights
    return implementation.compute_linear_loss_sum(flat_weights, *arguments)


def compute_token_weights(
    labels: Tensor, weights: Tensor | None, ignore_class: int, dtype: str
) -> Tensor:
    """Returns `weights` broadcast to the shape of `labels`, with 0 for ignored labels."""
    label_mask = ops.cast(ops.not_equal(labels, ignore_class), dtype)
    if weights is None:
        return label_mask
    weights = ops.cast(ops.convert_to_tensor(weights), dtype)
    size_pairs = zip(reversed(weights.shape), reversed(labels.shape), strict=False)
    has_mismatch = any(a != 1 and _is_size_mismatch(a, b) for a, b in size_pairs)
    if len(weights.shape) > len(labels.shape) or has_mismatch:
        raise ValueError(
            f"weights of shape {tuple(weights.shape)} do not broadcast to labels of shape "
            f"{tuple(labels.shape)}"
        )
    return label_mask * ops.broadcast_to(weights, ops.shape(labels))


def _select_implementation(values: Tensor) -> Any:
    """Returns the module, `native` or `portable`, that handles `values`."""
    if keras.backend.standardize_dtype(values.dtype) == "float64" or dispatch.get_fallback_reason():
        return portable
    from tf_nlm.ops.cross_entropy import native

    return native


def _validate_floats(name: str, values: Tensor) -> Tensor:
    values = ops.convert_to_tensor(values)
    if not keras.backend.is_float_dtype(values.dtype):
        dtype = keras.backend.standardize_dtype(values.dtype)
        raise TypeError(f"{name} must be floating point, not {dtype}")
    if len(values.shape) == 0 or values.shape[-1] == 0:
        raise ValueError(
            f"{name} must have a last axis that is not empty. Received: shape={tuple(values.shape)}"
        )
    return values


def _validate_labels(labels: Tensor, name: str, values: Tensor) -> Tensor:
    labels = ops.convert_to_tensor(labels)
    dtype = keras.backend.standardize_dtype(labels.dtype)
    if not keras.backend.is_int_dtype(dtype):
        raise TypeError(f"labels must be integer ids, not {dtype}")
    _check_shape("labels", labels, values.shape[:-1], f"that of {name} without its last axis")
    return labels if dtype in ("int32", "int64") else ops.cast(labels, "int32")


def _is_size_mismatch(size: int | None, other: int | None) -> bool:
    return size is not None and other is not None and size != other


def _check_shape(name: str, values: Tensor, shape: Sequence[int | None], description: str) -> None:
    if len(values.shape) != len(shape) or any(map(_is_size_mismatch, values.shape, shape)):
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, {description}. "
            f"Received: shape={tuple(values.shape)}"
        )
