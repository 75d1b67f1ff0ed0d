"""The native cross-entropy ops and their gradients. Inputs have one row for each token."""

from dataclasses import asdict
from typing import Any

import tensorflow as tf

from tf_nlm.ops import library
from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.runtime import is_on_cpu, may_need_gradients
from tf_nlm.ops.tensors import Tensor


def compute_softmax_losses(labels: Tensor, logits: Tensor, options: CrossEntropyOptions) -> Tensor:
    ops = library.load().ops
    attributes = asdict(options)
    labels = tf.cast(labels, tf.int64)
    with_gradients = may_need_gradients()

    @tf.custom_gradient
    def compute_losses(logits: Tensor) -> tuple[Tensor, Any]:
        losses, provisional_gradient = ops.tf_nlm_softmax_cross_entropy(
            labels, logits, with_gradients=with_gradients, **attributes
        )
        return losses, lambda upstream: ops.tf_nlm_softmax_cross_entropy_grad(
            labels, provisional_gradient, upstream, **attributes
        )

    return compute_losses(logits)


def compute_linear_losses(
    labels: Tensor,
    hidden: Tensor,
    table: Tensor,
    bias: Tensor,
    options: CrossEntropyOptions,
    uniform_samples: Tensor | None,
) -> Tensor:
    """Returns per-token losses. The backward pass, which has their weights, projects again."""

    @tf.custom_gradient
    def compute_losses(*inputs: Tensor) -> tuple[Tensor, Any]:
        def compute_gradients(upstream: Tensor) -> list[Tensor]:
            _, *gradients = _run_linear_kernel(
                labels, inputs, upstream, options, uniform_samples, with_gradients=True
            )
            return [
                tf.cast(gradient, x.dtype) for gradient, x in zip(gradients, inputs, strict=True)
            ]

        unused_weights = tf.zeros_like(labels, tf.float32)
        outputs = _run_linear_kernel(
            labels, inputs, unused_weights, options, None, with_gradients=False
        )
        return outputs[0], compute_gradients

    return compute_losses(hidden, table, bias)


def compute_linear_loss_sum(
    weights: Tensor,
    labels: Tensor,
    hidden: Tensor,
    table: Tensor,
    bias: Tensor,
    options: CrossEntropyOptions,
    uniform_samples: Tensor | None,
) -> Tensor:
    """Returns the weighted sum of the losses. The same kernel call computes the gradients."""
    with_gradients = may_need_gradients()

    @tf.custom_gradient
    def compute_loss_sum(weights: Tensor, *inputs: Tensor) -> tuple[Tensor, Any]:
        losses, *gradients = _run_linear_kernel(
            labels, inputs, weights, options, uniform_samples, with_gradients
        )

        def compute_gradients(upstream: Tensor) -> list[Tensor]:
            # Scaled in float32, so that loss scaling prevents float16 underflow.
            pairs = zip([losses, *gradients], [weights, *inputs], strict=True)
            return [tf.cast(gradient * upstream, x.dtype) for gradient, x in pairs]

        return tf.reduce_sum(weights * losses), compute_gradients

    return compute_loss_sum(weights, hidden, table, bias)


def _run_linear_kernel(
    labels: Tensor,
    inputs: tuple[Tensor, ...],
    weights: Tensor,
    options: CrossEntropyOptions,
    uniform_samples: Tensor | None,
    with_gradients: bool,
) -> Any:
    hidden, table, bias = inputs
    dtype = tf.float32 if is_on_cpu() else hidden.dtype  # A CPU multiplies fastest in float32.
    return library.load().ops.tf_nlm_linear_cross_entropy(
        tf.cast(labels, tf.int64),
        tf.cast(hidden, dtype),
        tf.cast(table, dtype),
        bias,
        weights,
        tf.zeros([0]) if uniform_samples is None else uniform_samples,
        with_gradients=with_gradients,
        **asdict(options),
    )
