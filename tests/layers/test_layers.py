import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_nlm.layers import (
    LockedDropout,
    Recurrent,
    RecurrentStack,
    RelativeAttention,
    TokenEmbedding,
    VocabularyHead,
)
from tf_nlm.layers.weight_names import get_named_weights


@pytest.mark.parametrize(
    ("cell", "keras_class"), [("elman", keras.layers.SimpleRNN), ("lstm", keras.layers.LSTM)]
)
def test_cells_match_keras_with_padded_and_empty_rows(cell, keras_class):
    inputs = keras.random.normal((3, 6, 4))
    mask = tf.sequence_mask([6, 2, 0], 6)
    layer, reference = Recurrent(cell, 5), keras_class(5, return_sequences=True, return_state=True)
    layer(inputs), reference(inputs)
    layer.projection.bias.assign(keras.random.normal(layer.projection.bias.shape))
    reference.set_weights(
        [layer.projection.kernel, layer.cell.recurrent_kernel, layer.projection.bias]
    )
    outputs, state = layer(inputs, mask=mask)
    for a, b in zip([outputs, *state], reference(inputs, mask=mask), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def randomize_weights(layer, *inputs):
    layer(*inputs)
    layer.set_weights([np.random.normal(size=weight.shape) / 2 for weight in layer.weights])
    return layer


def test_gru_matches_keras():
    inputs = keras.random.normal((3, 6, 4))
    layer, reference = randomize_weights(Recurrent("gru", 5), inputs), keras.layers.GRU(5)
    reference(inputs)
    biases = np.stack([layer.projection.bias, np.pad(layer.cell.past_bias, (10, 0))])
    reference.set_weights([layer.projection.kernel, layer.cell.recurrent_kernel, biases])
    np.testing.assert_allclose(layer(inputs)[1][0], reference(inputs), atol=1e-6)


@pytest.mark.parametrize(("cell", "options"), [("simplified_gru", {}), ("highway", {"depth": 3})])
def test_gated_updates_follow_their_equations(cell, options):
    inputs = np.random.normal(size=(2, 6, 4)).astype("f")
    layer = randomize_weights(Recurrent(cell, 5, cell_options=options), inputs)
    kernels = np.split(layer.cell.recurrent_kernel.numpy(), layer.cell.depth, axis=1)
    biases = [bias.numpy() for bias in layer.cell.biases] if options else [0]
    state = np.zeros((2, 5))
    for x in layer.projection(inputs).numpy().swapaxes(0, 1):
        for level, (kernel, bias) in enumerate(zip(kernels, biases, strict=True)):
            pre_activations = state @ kernel + bias + x * (level == 0)
            gate = 1 / (1 + np.exp(-pre_activations[:, :5]))
            state = gate * np.tanh(pre_activations[:, 5:]) + (1 - gate) * state
    np.testing.assert_allclose(layer(inputs)[0][:, -1], state, atol=1e-5)


@pytest.mark.slow
def test_projected_bidirectional_stack_matches_pytorch():
    import torch

    inputs, lengths = np.random.normal(size=(3, 6, 4)).astype("f"), [6, 4, 1]
    options = {"bidirectional": True, "cell_options": {"projection": 3}}
    layer = randomize_weights(RecurrentStack("lstm", [5, 5], **options), inputs)
    reference = torch.nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3)
    values = [
        value
        for pair in zip(layer.forwards, layer.backwards, strict=True)
        for x in pair
        for value in (
            x.projection.kernel,
            x.cell.recurrent_kernel,
            x.projection.bias,
            0 * x.projection.bias,
            x.cell.output_kernel,
        )
    ]
    for parameter, value in zip(reference.parameters(), values, strict=True):
        parameter.data = torch.tensor(value.numpy().T.copy())
    packed = torch.nn.utils.rnn.pack_padded_sequence(
        torch.tensor(inputs), lengths, batch_first=True
    )
    expected, _ = torch.nn.utils.rnn.pad_packed_sequence(reference(packed)[0], batch_first=True)
    mask = tf.sequence_mask(lengths)
    np.testing.assert_allclose(
        layer(inputs, mask=mask)[0][mask], expected.detach().numpy()[mask], atol=1e-5
    )


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_bidirectional_stack_ignores_padding_and_empty_rows(cell):
    inputs = np.random.normal(size=(3, 6, 4)).astype("f")
    stack = randomize_weights(
        RecurrentStack(cell, [5, 5], residual=True, bidirectional=True), inputs
    )
    outputs, state = stack(inputs, mask=tf.sequence_mask([6, 2, 0]))
    expected_outputs, expected_state = stack(inputs[1:2, :2])
    np.testing.assert_allclose(outputs[1:2, :2], expected_outputs, atol=1e-6)
    np.testing.assert_allclose(np.stack(state)[:, 1:2], expected_state, atol=1e-6)
    assert not np.stack(state)[:, 2].any()


def test_residual_stack_adds_input_when_sizes_match():
    inputs = keras.random.normal((2, 6, 4))
    stack = randomize_weights(RecurrentStack("gru", [5, 5], residual=True), inputs)
    first, _ = stack.forwards[0](inputs)
    np.testing.assert_allclose(stack(inputs)[0], first + stack.forwards[1](first)[0], atol=1e-6)


def test_state_dropout_masks_same_units_at_every_step():
    layer, inputs = Recurrent("lstm", 40, state_dropout=0.5), keras.random.normal((1, 9, 4))
    with tf.GradientTape() as tape:
        outputs, _ = layer(inputs, training=True)
    is_unused = tape.gradient(outputs, layer.cell.recurrent_kernel).numpy() == 0
    assert 0.3 < is_unused.all(axis=1).mean() == is_unused.any(axis=1).mean() < 0.7


@pytest.mark.parametrize("time", [1, 5, 11])
@pytest.mark.parametrize("has_static_shape", [True, False])
def test_relative_attention_matches_definition(time, has_static_shape):
    x, cache = (np.random.normal(size=shape).astype("f") for shape in ((1, time, 6), (1, 3, 12)))
    layer = randomize_weights(RelativeAttention(6, num_heads=2, context=3), x, cache)
    key_value = np.concatenate([cache, layer.key_and_value(x)], axis=1)[0]
    angles = np.arange(4)[:, None] / 10_000 ** (np.arange(0, 6, 2) / 6)
    distances = layer.distance(np.dstack([np.sin(angles), np.cos(angles)]).reshape(4, 6)).numpy()
    attention_output = np.zeros((time, 6))
    for t, query in enumerate(layer.query(x).numpy()[0]):
        keys, values = np.split(key_value[t : t + 4][::-1], 2, axis=1)
        for head in (slice(0, 3), slice(3, 6)):
            weights = np.exp((keys + distances)[:, head] @ query[head] / 3**0.5)
            attention_output[t, head] = weights @ values[:, head] / weights.sum()
    signature = None if has_static_shape else [tf.TensorSpec((None, None, 6))]
    actual, new_cache = tf.function(lambda x: layer(x, cache), input_signature=signature)(x)
    np.testing.assert_allclose(actual[0], layer.merge(attention_output), atol=1e-5)
    np.testing.assert_allclose(new_cache[0], key_value[-3:], atol=1e-6)


def test_slow_units_match_elman_cell_with_dominant_diagonal():
    inputs = keras.random.normal((2, 30, 4))
    layer = Recurrent("elman", 6, cell_options={"activation": "relu6", "slow_fraction": 0.5})
    reference = keras.layers.SimpleRNN(6, "relu6", return_sequences=True)
    layer(inputs), reference(inputs)
    retention = np.float32([0.5, 0.9, 0.98, 0, 0, 0])
    recurrent = np.diag(retention) + layer.cell.recurrent_kernel * (1 - retention)
    reference.set_weights(
        [layer.projection.kernel * (1 - retention), recurrent, layer.projection.bias]
    )
    np.testing.assert_allclose(layer(inputs)[0], reference(inputs), atol=1e-5)


def test_weight_dropout_uses_one_mask_per_call_and_propagates_gradient():
    layer, inputs = Recurrent("elman", 30, weight_dropout=0.5), keras.random.normal((2, 9, 4))
    with tf.GradientTape() as tape:
        outputs, _ = layer(inputs, training=True)
    assert 0.4 < np.mean(tape.gradient(outputs, layer.cell.recurrent_kernel) == 0) < 0.6
    assert not np.allclose(outputs, layer(inputs, training=True)[0])
    np.testing.assert_array_equal(layer(inputs)[0], layer(inputs)[0])


def test_locked_dropout_is_fixed_over_time_only():
    layer, ones = LockedDropout(0.5), np.ones((2, 5, 64), "f")
    step = tf.function(lambda: layer(ones, training=True))
    first, second = step().numpy(), step().numpy()
    assert (first == first[:, :1]).all()
    assert set(first.ravel()) == {0, 2}
    assert (first[0] != first[1]).any()
    assert (first != second).any()
    np.testing.assert_array_equal(layer(ones), ones)


def test_embedding_dropout_drops_whole_words():
    layer, ids = TokenEmbedding(100, 4, dropout=0.5), np.tile(np.arange(100), (2, 1))
    factors = (layer(ids, training=True) / layer(ids)).numpy()
    assert set(factors.ravel()) == {0, 2}
    assert (factors == factors[:1, :, :1]).all()


def test_layers_save_and_load_in_functional_model(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    outputs, _ = Recurrent("lstm", 6, weight_dropout=0.1)(
        LockedDropout(0.1)(TokenEmbedding(11, 4)(ids))
    )
    outputs, _ = RecurrentStack("highway", [5, 5], dropout=0.1, bidirectional=True)(outputs)
    model = keras.Model(ids, VocabularyHead(11)(outputs))
    model.save(tmp_path / "model.keras")
    batch = np.int32([[1, 2, 3]])
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(batch), model(batch)
    )


def test_weight_names_are_independent_of_previously_built_layers():
    def get_names():
        model = keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2), keras.layers.Dense(2)])
        return list(get_named_weights(model))

    assert get_names() == get_names()
    assert len(get_names()) == 5


def test_token_embedding_works_in_sequential_without_input_layer():
    embedding = TokenEmbedding(5, 3)
    outputs = keras.Sequential([embedding])(np.array([[4, 0]]))
    np.testing.assert_array_equal(outputs[0], embedding.embeddings.numpy()[[4, 0]])
