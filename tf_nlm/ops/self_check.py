"""Compares the native kernels with the portable implementation on this machine."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_nlm.common.types import IGNORE
from tf_nlm.ops.cross_entropy import native, portable
from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.tensors import Tensor

# The sizes are odd, so that every kernel processes partial tiles.
TOKEN_COUNT, HIDDEN_SIZE, VOCABULARY_SIZE = 301, 67, 5003


def compute_max_relative_error(device: str, dtype: str) -> float:
    """Returns the maximum relative error of the losses and gradients of both cross-entropy ops."""
    generator = np.random.default_rng(0)
    is_ignored = generator.random(TOKEN_COUNT) < 0.1
    labels = np.where(is_ignored, IGNORE, generator.integers(VOCABULARY_SIZE, size=TOKEN_COUNT))
    shapes = [
        (TOKEN_COUNT, VOCABULARY_SIZE),
        (TOKEN_COUNT, HIDDEN_SIZE),
        (VOCABULARY_SIZE, HIDDEN_SIZE),
    ]
    inputs = [tf.cast(generator.normal(size=shape) / 2, dtype) for shape in shapes]
    inputs.append(tf.cast(generator.normal(size=VOCABULARY_SIZE), tf.float32))
    allows_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)  # TF32 rounds to 10 bits.
    try:
        with tf.device(device):
            actual = _compute_losses_and_gradients(native, tf.constant(labels), inputs)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(allows_tf32)
    with tf.device("CPU"):
        expected = _compute_losses_and_gradients(portable, tf.constant(labels), inputs)
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _compute_losses_and_gradients(
    implementation: Any, labels: Tensor, inputs: list[Tensor]
) -> list[Any]:
    options = CrossEntropyOptions(IGNORE, label_smoothing=0.1, z_loss=1e-3)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        losses = [
            implementation.compute_softmax_losses(labels, inputs[0], options),
            implementation.compute_linear_loss_sum(
                tf.ones(TOKEN_COUNT), labels, *inputs[1:], options, None
            ),
        ]
    return [tf.cast(x, tf.float32).numpy() for x in (*losses, *tape.gradient(losses, inputs))]
