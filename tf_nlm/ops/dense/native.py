"""The native dense and layer normalization ops. Their gradients are differentiable."""

from typing import Any

import tensorflow as tf

from tf_nlm.ops import library
from tf_nlm.ops.dense.portable import ACTIVATIONS, standardize
from tf_nlm.ops.tensors import Tensor, flatten_to_rows


def dense(
    x: Tensor, kernel: Tensor, bias: Tensor | None, activation: str, is_transposed: bool
) -> Tensor:
    bias = tf.zeros([0]) if bias is None else bias
    return library.load().ops.tf_nlm_affine(x, kernel, bias, activation, is_transposed)[0]


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return library.load().ops.tf_nlm_layer_norm(x, gamma, beta, epsilon)


@tf.RegisterGradient("TfNlmAffine")
def _compute_dense_gradients(
    op: Any, grad_outputs: Tensor, grad_pre_activations: Tensor
) -> list[Tensor | None]:
    x, kernel, bias = op.inputs
    is_transposed = op.get_attr("is_transposed")
    activation = op.get_attr("activation").decode()
    grad_outputs = tf.convert_to_tensor(grad_outputs)
    if activation == "linear":
        grad_pre_activations = grad_outputs
    else:
        # Deferred to the backward pass, so that the activation's intermediates are not kept alive.
        with tf.control_dependencies([grad_outputs]), tf.GradientTape() as tape:
            tape.watch(pre_activations := op.outputs[1])
            outputs = ACTIVATIONS[activation](pre_activations)
        grad_pre_activations += tape.gradient(outputs, pre_activations, grad_outputs)
    grad_rows = flatten_to_rows(grad_pre_activations)
    input_rows = flatten_to_rows(x)
    left, right = (grad_rows, input_rows) if is_transposed else (input_rows, grad_rows)
    return [
        dense(grad_pre_activations, kernel, None, "linear", not is_transposed),
        dense(tf.transpose(left), right, None, "linear", False),
        None if bias.shape == [0] else tf.reduce_sum(grad_rows, 0),
    ]


@tf.RegisterGradient("TfNlmLayerNorm")
def _compute_layer_norm_gradients(op: Any, grad_outputs: Tensor) -> list[Tensor]:
    x, gamma, _ = op.inputs
    grad_outputs = tf.convert_to_tensor(grad_outputs)
    with tf.control_dependencies([grad_outputs]):
        normalized, inverse_std = standardize(tf.identity(x), op.get_attr("epsilon"))
    grad_normalized = grad_outputs * gamma
    mean_term = tf.reduce_mean(grad_normalized, -1, True)
    variance_term = normalized * tf.reduce_mean(grad_normalized * normalized, -1, True)
    grad_x = (grad_normalized - (mean_term + variance_term)) * inverse_std
    grad_gamma = tf.reduce_sum(flatten_to_rows(grad_outputs * normalized), 0)
    grad_beta = tf.reduce_sum(flatten_to_rows(grad_outputs), 0)
    return [grad_x, grad_gamma, grad_beta]
