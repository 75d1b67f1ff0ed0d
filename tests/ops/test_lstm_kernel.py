"""The fused LSTM against Keras's built-in cell in float64."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import (
    assert_close,
    compute_with_gradients,
    get_graph_nodes,
    run_reference_lstm,
)
from tf_nlm.layers import Recurrent
from tf_nlm.ops import dispatch, library
from tf_nlm.ops.lstm.native import lstm
from tf_nlm.ops.lstm.portable import block_lstm


def concatenate_results(outputs, state):
    return tf.concat([outputs, tf.stack(state, 1)], 1)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9, 200), (7, 5, 33), (20, 6, 130), (101, 3, 17)])
def test_lstm_outputs_and_gradients_match_reference(shape, in_graph):
    batch_size, sequence_length, width = shape
    generator = np.random.default_rng(0)
    values = [
        generator.normal(size=(batch_size, sequence_length, 4 * width)),
        generator.normal(size=(width, 4 * width)) / width**0.5,
        *generator.normal(size=(2, batch_size, width)),
    ]
    mask = generator.random((batch_size, sequence_length)) < 0.8
    mask[0] = True
    upstream = generator.normal(size=(batch_size, sequence_length + 2, width))

    def run_native_lstm(projected_inputs, kernel, *state):
        return concatenate_results(*lstm(projected_inputs, kernel, state, mask))

    actual = compute_with_gradients(
        tf.function(run_native_lstm) if in_graph else run_native_lstm,
        *values,
        upstream=upstream,
        dtype="float32",
    )
    expected = compute_with_gradients(
        lambda *x: run_reference_lstm(mask, *x), *values, upstream=upstream
    )
    assert_close(actual, expected)


def test_lstm_saturates_on_large_inputs_and_propagates_nan():
    projected_inputs = np.float32([[[1e4] * 4], [[-1e4] * 4], [[np.nan] * 4]])
    outputs, _ = lstm(projected_inputs, np.ones((1, 4), "f"), np.zeros((2, 3, 1), "f"), None)
    np.testing.assert_allclose(outputs.numpy().ravel(), [np.tanh(1), 0, np.nan], rtol=1e-6)


def test_lstm_preserves_state_on_empty_sequence():
    state = np.random.default_rng(0).random((2, 3, 5), "f")
    _, final_state = lstm(np.zeros((3, 0, 20), "f"), np.ones((5, 20), "f"), state, None)
    np.testing.assert_array_equal(final_state, state)


def test_lstm_op_validates_every_shape():
    shapes = [(2, 3, 8), (2, 8), (2, 2), (2, 2), (2, 3)]
    for index, shape in enumerate(shapes):
        inputs = [tf.zeros(x) for x in (*shapes[:index], (*shape[:-1], 5), *shapes[index + 1 :])]
        with pytest.raises(tf.errors.InvalidArgumentError, match="must have shape"):
            library.load().ops.tf_nlm_lstm(*inputs[:4], inputs[4] == 0)


def test_recurrent_layer_uses_kernel_only_where_supported():
    layer, inputs = Recurrent("lstm", 4), keras.random.normal((2, 5, 3))

    def get_op_names(**options):
        graph = tf.function(lambda: layer(inputs), **options).get_concrete_function().graph
        return {node.op for node in get_graph_nodes(graph.as_graph_def())}

    expected = concatenate_results(*layer(inputs))
    assert "TfNlmLstm" in get_op_names()
    assert "TfNlmLstm" not in get_op_names(jit_compile=True)
    with tf_nlm.ops.use_portable():
        assert "TfNlmLstm" not in get_op_names()
        np.testing.assert_allclose(concatenate_results(*layer(inputs)), expected, atol=1e-6)


def test_recurrent_layer_uses_builtin_lstm_with_gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "has_gpu", lambda: True)
    layer, inputs = Recurrent("lstm", 4), keras.random.normal((2, 5, 3))

    def compute_results():
        with tf.GradientTape() as tape:
            result = concatenate_results(*layer(inputs))
        return [result, *tape.gradient(result, layer.weights)]

    builtin_calls = []
    call_builtin_layer = keras.layers.LSTM.call

    def record_builtin_call(*args, **kwargs):
        builtin_calls.append(args)
        return call_builtin_layer(*args, **kwargs)

    layer.build(inputs.shape)
    monkeypatch.setattr(keras.layers.LSTM, "call", record_builtin_call)
    builtin_results = compute_results()
    assert len(builtin_calls) == 1
    assert len(layer.variables) == 3
    with tf_nlm.ops.use_portable():
        assert_close(builtin_results, compute_results())
    assert len(builtin_calls) == 1


def test_block_lstm_matches_keras_cell_for_any_mask():
    generator = np.random.default_rng(0)
    shapes = (5, 40, 12), (3, 12), (5, 3), (5, 3)
    projected_inputs, kernel, *state = (
        tf.constant(generator.normal(size=x), "float32") for x in shapes
    )
    mask = generator.random((5, 40)) < np.linspace(0, 1, 5)[:, None]
    outputs, final_state = block_lstm(
        projected_inputs, [tf.eye(12), kernel, tf.zeros(12)], state, mask
    )
    expected = run_reference_lstm(mask, projected_inputs, kernel, *state)
    np.testing.assert_allclose(
        tf.concat([outputs, tf.stack(final_state, 1)], 1), expected, atol=1e-5
    )
