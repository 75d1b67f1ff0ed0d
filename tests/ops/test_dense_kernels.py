"""The dense and layer normalization ops against built-in ops in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import REFERENCE_ACTIVATIONS, assert_close, compute_with_gradients
from tf_nlm.ops import dense, library

SHAPES = [(1, 1, 1), (1, 200, 600), (7, 37, 83), (48, 13, 17), (49, 300, 70), (401, 5, 130)]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "activation"), list(zip(SHAPES, ["linear", *REFERENCE_ACTIVATIONS], strict=True))
)
def test_dense_outputs_and_gradients_match_reference(path, shape, activation, is_transposed):
    m, k, n = shape
    normal = np.random.default_rng(0).normal
    kernel = normal(size=(k, n)) * 2 / k**0.5
    values = (
        normal(size=(1, m, k)),
        kernel.T if is_transposed else kernel,
        normal(size=n),
    )
    upstream = normal(size=(1, m, n))

    def compute_reference(x, kernel, bias):
        return REFERENCE_ACTIVATIONS[activation](
            tf.matmul(x, kernel, transpose_b=is_transposed) + bias
        )

    def compute_dense(*values):
        return dense.dense(*values, activation, is_transposed)

    expected = compute_with_gradients(compute_reference, *values, upstream=upstream)
    for function in (compute_dense, tf.function(compute_dense)):
        assert_close(
            compute_with_gradients(function, *values, upstream=upstream, dtype="float32"), expected
        )


def test_dense_supports_second_derivative(path):
    x, kernel = tf.constant([[0.5, -1.0]]), tf.constant([[2.0], [0.25]])
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = dense.dense(x, kernel, None, "tanh")
        first_derivative = inner.gradient(y, x)[0, 0]
    second_derivative = -2 * np.tanh(0.75) / np.cosh(0.75) ** 2
    np.testing.assert_allclose(
        outer.gradient(first_derivative, x),
        [[4 * second_derivative, second_derivative / 2]],
        rtol=1e-5,
    )


@pytest.mark.parametrize("activation", REFERENCE_ACTIVATIONS)
def test_dense_saturates_on_large_inputs_and_propagates_nan(activation):
    x = np.float32([[-1e4], [-6], [0], [1e-3], [6], [1e4], [np.nan]])
    actual = dense.dense(tf.constant(x), tf.ones((1, 1)), None, activation)
    np.testing.assert_allclose(actual, REFERENCE_ACTIVATIONS[activation](x), 1e-6, 1e-6)


@pytest.mark.parametrize("shape", [(1, 2), (2, 3, 37), (500, 768)])
def test_layer_norm_outputs_and_gradients_match_keras(path, shape):
    normal = np.random.default_rng(0).normal
    values = normal(3, size=shape), *normal(size=(2, shape[-1]))
    upstream = normal(size=shape)
    layer = keras.layers.LayerNormalization(epsilon=0.1, dtype="float64")
    layer.build(shape)
    expected = compute_with_gradients(
        lambda x, *w: layer.stateless_call(w, [], x)[0], *values, upstream=upstream
    )
    actual = compute_with_gradients(
        lambda *x: dense.layer_norm(*x, 0.1), *values, upstream=upstream, dtype="float32"
    )
    assert_close(actual, expected)


def test_dense_ops_validate_every_shape():
    ops = library.load().ops
    empty_results = compute_with_gradients(dense.dense, tf.ones((0, 3)), tf.ones((3, 2)))
    np.testing.assert_equal(empty_results, [np.zeros((0, 2)), np.zeros((0, 3)), np.zeros((3, 2))])
    for shapes in [
        ((2, 4), (3, 2), (2,)),
        ((2, 3), (3, 2), (3,)),
        ((), (3, 2), (2,)),
        ((2, 3), (3,), (2,)),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="must"):
            ops.tf_nlm_affine(*map(tf.ones, shapes), "linear", False)
    for shapes in [((2, 4), (3,), (3,)), ((2, 3), (3,), (2,))]:
        with pytest.raises(tf.errors.InvalidArgumentError, match="must"):
            ops.tf_nlm_layer_norm(*map(tf.ones, shapes), 1.0)
