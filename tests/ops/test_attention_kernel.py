"""The fused attention against built-in ops in float64, and against the portable version."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import assert_close, compute_with_gradients, run_reference_attention
from tf_nlm.layers import Attention
from tf_nlm.ops.attention.native import attention


def create_inputs(batch_size, head_count, query_length, key_length, head_dim):
    normal = np.random.default_rng(0).normal
    queries, upstream = normal(size=(2, batch_size, query_length, head_count * head_dim))
    values = queries, *normal(size=(2, batch_size, head_count, key_length, head_dim))
    return values, normal(size=(batch_size, key_length)).astype("float32"), upstream


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 2, 2, 1), (3, 2, 1, 9, 64), (2, 3, 37, 250, 21)])
def test_attention_outputs_and_gradients_match_reference(shape, is_causal):
    values, bias, upstream = create_inputs(*shape)
    function = functools.partial(
        attention, key_bias=bias, is_causal=is_causal, dropout_rate=0.0, seed=0
    )
    reference = functools.partial(run_reference_attention, bias=bias, is_causal=is_causal)
    actual = compute_with_gradients(function, *values, upstream=upstream, dtype="float32")
    assert_close(actual, compute_with_gradients(reference, *values, upstream=upstream))


def test_attention_dropout_is_unbiased_independent_and_reused_in_gradient():
    (queries, keys, values), bias, upstream = create_inputs(2, 3, 64, 64, 64)

    def get_dropout_scales(seed):
        # With uniform weights and identity values, the outputs equal the dropout mask.
        eye = np.broadcast_to(np.eye(64, dtype="f"), keys.shape)
        outputs = attention(np.zeros_like(queries, "f"), eye, eye, 0 * bias, False, 0.25, seed)
        return 64 * outputs.numpy().reshape(2, 64, 3, 64).transpose(0, 2, 1, 3)

    scales = get_dropout_scales(7)
    np.testing.assert_allclose(np.unique(scales.round(4)), [0, 4 / 3], atol=1e-4)
    assert scales.mean() == pytest.approx(1, abs=0.015)
    for other in (
        get_dropout_scales(8),
        *(np.roll(scales, 1, axis) for axis in range(4)),
        np.roll(scales, 16, 2),
    ):
        assert abs(np.corrcoef(scales.ravel(), other.ravel())[0, 1]) < 0.03
    function = functools.partial(
        attention, key_bias=bias, is_causal=False, dropout_rate=0.25, seed=7
    )
    reference = functools.partial(
        run_reference_attention, bias=bias, is_causal=False, dropout_scales=np.float64(scales)
    )
    actual = compute_with_gradients(
        function, queries, keys, values, upstream=upstream, dtype="float32"
    )
    assert_close(
        actual, compute_with_gradients(reference, queries, keys, values, upstream=upstream)
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_layer_with_cache_matches_portable(causal):
    layer = Attention(12, 3, dropout=0.5, causal=causal)
    x = keras.random.normal((2, 7, 12))
    attention_mask = np.arange(7) != np.array([[2], [5]])

    def compute_last_outputs(**options):
        cache = layer(x[:, :4], None, attention_mask[:, :4])[1]
        return layer(x[:, 4:], cache, attention_mask, **options)[0].numpy()

    with tf_nlm.ops.use_portable():
        expected = layer(x, None, attention_mask)[0][:, 4:]
    np.testing.assert_allclose(compute_last_outputs(), expected, atol=1e-6)
    assert (
        np.abs(compute_last_outputs(training=True) - compute_last_outputs(training=True)).max()
        > 0.01
    )


def test_attention_op_validates_every_shape():
    shapes = [(2, 3, 8), (2, 2, 5, 4), (2, 2, 5, 4), (2, 5)]
    for index, shape in enumerate(shapes):
        inputs = [tf.zeros(x) for x in (*shapes[:index], (*shape[:-1], 7), *shapes[index + 1 :])]
        with pytest.raises(tf.errors.InvalidArgumentError, match="must have shape"):
            attention(*inputs, True, 0.0, 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a key to see"):
        attention(tf.zeros((2, 6, 8)), *map(tf.zeros, shapes[1:]), True, 0.0, 0)
