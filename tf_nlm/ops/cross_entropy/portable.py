"""The cross-entropy in built-in ops: for XLA, exports and other backends, and as the reference.

Inputs are flat: `labels` is `[tokens]`. Sampling does not speed up a dense product, so this module
ignores `uniform_samples` and returns the exact gradient, the expected value of the sampled one.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.tensors import Tensor

MAX_CHUNK_LOGITS = 2**24
MIN_CHUNK_TOKENS = 128


def compute_softmax_losses(labels: Tensor, logits: Tensor, options: CrossEntropyOptions) -> Tensor:
    labels = _validate_labels(labels, ops.shape(logits)[1], options)
    logits = ops.cast(logits, keras.backend.result_type(logits.dtype, "float32"))
    return _compute_losses(labels, _zero_ignored_rows(labels, logits, options), options)


def compute_linear_losses(
    labels: Tensor,
    hidden: Tensor,
    table: Tensor,
    bias: Tensor,
    options: CrossEntropyOptions,
    uniform_samples: Tensor | None,
) -> Tensor:
    del uniform_samples
    labels = _validate_labels(labels, ops.shape(table)[0], options)
    chunks = _Chunks(ops.shape(labels)[0], table.shape[0])
    chunked_labels = chunks.split(labels, pad_value=options.ignore_class)

    @ops.custom_gradient
    def compute_chunked_losses(hidden: Tensor, table: Tensor, bias: Tensor) -> tuple[Tensor, Any]:
        def compute_logits(i: Tensor) -> Tensor:
            # TensorFlow's CPU product is much slower with a transposed `table`.
            return ops.add(ops.transpose(ops.matmul(table, ops.transpose(hidden[i]))), bias)

        def run_forward_chunk(i: Tensor, losses: Tensor) -> Tensor:
            return _set_row(
                losses, i, _compute_losses(chunked_labels[i], compute_logits(i), options)
            )

        def compute_gradients(*args: Tensor, upstream: Tensor | None = None) -> Any:
            weights = args[0] if upstream is None else upstream  # PyTorch passes it by name.

            def run_backward_chunk(
                i: Tensor, accumulators: tuple[Tensor, ...]
            ) -> tuple[Tensor, ...]:
                grad_hidden, grad_table, grad_bias = accumulators
                grad_logits = _compute_grad_logits(
                    chunked_labels[i], compute_logits(i), weights[i], options
                )
                return (
                    _set_row(grad_hidden, i, ops.matmul(grad_logits, table)),
                    grad_table + ops.matmul(ops.transpose(grad_logits), hidden[i]),
                    grad_bias + ops.sum(grad_logits, axis=0),
                )

            return chunks.run_loop(
                run_backward_chunk, tuple(map(ops.zeros_like, (hidden, table, bias)))
            )

        return chunks.run_loop(run_forward_chunk, ops.zeros_like(hidden[..., 0])), compute_gradients

    hidden = _zero_ignored_rows(labels, ops.cast(hidden, bias.dtype), options)
    return chunks.join(
        compute_chunked_losses(chunks.split(hidden), ops.cast(table, bias.dtype), bias)
    )


def compute_linear_loss_sum(weights: Tensor, *arguments: Any) -> Tensor:
    return ops.sum(weights * compute_linear_losses(*arguments))


def _compute_losses(labels: Tensor, logits: Tensor, options: CrossEntropyOptions) -> Tensor:
    shifted, log_sum, log_normalizer = _normalize(logits)
    is_in_range = ops.logical_and(labels >= 0, labels < ops.shape(logits)[1])
    label_logit = ops.take_along_axis(shifted, ops.where(is_in_range, labels, 0)[:, None], axis=1)
    losses = log_sum - (1 - options.label_smoothing) * label_logit
    if options.label_smoothing:
        losses -= options.label_smoothing * ops.mean(shifted, axis=1, keepdims=True)
    if options.z_loss:
        losses += options.z_loss * ops.square(log_normalizer)
    # Compiled code cannot raise, so an out-of-range label gives a NaN loss.
    losses = ops.where(is_in_range, losses[:, 0], float("nan"))
    return ops.where(labels == options.ignore_class, 0.0, losses)


def _compute_grad_logits(
    labels: Tensor, logits: Tensor, weights: Tensor, options: CrossEntropyOptions
) -> Tensor:
    shifted, log_sum, log_normalizer = _normalize(logits)
    vocabulary_size = ops.shape(logits)[1]
    smoothing = options.label_smoothing
    is_label = ops.equal(labels[:, None], ops.arange(vocabulary_size, dtype=labels.dtype))
    target = (1 - smoothing) * ops.cast(is_label, logits.dtype)
    target += smoothing / ops.cast(vocabulary_size, logits.dtype)
    softmax = ops.exp(shifted - log_sum) * (1 + 2 * options.z_loss * log_normalizer)
    return (softmax - target) * ops.where(labels == options.ignore_class, 0.0, weights)[:, None]


def _normalize(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the logits minus their maximum, and the logsumexp after and before that shift."""
    max_logit = ops.stop_gradient(ops.max(logits, axis=1, keepdims=True, initial=float("-inf")))
    shifted = logits - max_logit
    log_sum = ops.log(ops.sum(ops.exp(shifted), axis=1, keepdims=True))
    return shifted, log_sum, max_logit + log_sum


def _zero_ignored_rows(labels: Tensor, rows: Tensor, options: CrossEntropyOptions) -> Tensor:
    """Zeroes the ignored rows, so that not even a NaN in them reaches a gradient."""
    return ops.where((labels == options.ignore_class)[:, None], 0.0, rows)


def _validate_labels(
    labels: Tensor, vocabulary_size: Tensor, options: CrossEntropyOptions
) -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return labels
    from tf_nlm.ops import runtime

    return runtime.validate_labels(labels, vocabulary_size, options.ignore_class)


def _set_row(rows: Tensor, index: Tensor, row: Tensor) -> Tensor:
    # Not slice_update, which on TensorFlow is an op that only XLA runs.
    return ops.scatter_update(rows, ops.reshape(index, [1, 1]), row[None])


class _Chunks:
    """Splits the tokens into chunks of equal size, as compiled loops require."""

    def __init__(self, token_count: Tensor, vocabulary_size: int | None) -> None:
        max_size = max(
            MIN_CHUNK_TOKENS, MAX_CHUNK_LOGITS // vocabulary_size if vocabulary_size else 0
        )
        maximum = max if isinstance(token_count, int) else ops.maximum
        nonzero_count = maximum(token_count, 1)
        self.token_count = token_count
        self.count = (nonzero_count + max_size - 1) // max_size
        self.size = (nonzero_count + self.count - 1) // self.count

    def split(self, values: Tensor, pad_value: int = 0) -> Tensor:
        row_shape = ops.shape(values)[1:]
        padding = ops.full(
            (self.count * self.size - self.token_count, *row_shape), pad_value, values.dtype
        )
        return ops.reshape(ops.concatenate([values, padding]), (self.count, self.size, *row_shape))

    def join(self, values: Tensor) -> Tensor:
        return ops.reshape(values, [-1])[: self.token_count]

    def run_loop(self, body: Callable[[Tensor, Any], Any], initial: Any) -> Any:
        if isinstance(self.count, int) and self.count == 1:
            return body(0, initial)
        return ops.fori_loop(0, self.count, body, initial)
