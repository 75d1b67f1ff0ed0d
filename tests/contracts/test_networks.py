"""The contract of every causal network. Add each new network to `NETWORKS`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import assert_builtin_ops, compute_log_probs, evaluate, scale_weights
from tf_nlm.layers import CELLS
from tf_nlm.models.registry import deserialize_network

DROPOUT_OPTIONS = {"dropout": 0.1, "embedding_dropout": 0.05}
NETWORKS = {
    "fnn": {"name": "FNN", "width": 16, "embedding_width": 8, "context": 3, **DROPOUT_OPTIONS},
    "lstm": {"name": "RNN", "cell": "lstm", "width": 16, "num_layers": 2, "input_scale": 4.0},
    "topics": {
        "name": "TopicRNN",
        "width": 16,
        "num_topics": 3,
        "topic_context": 6,
        **DROPOUT_OPTIONS,
    },
    "rhn": {"name": "RHN", "width": 16, "depth": 2, "state_dropout": 0.1, **DROPOUT_OPTIONS},
    "awd": {
        "name": "AWDLSTM",
        "width": 20,
        "embedding_width": 12,
        "num_layers": 2,
        **DROPOUT_OPTIONS,
    },
    "transformer": {
        "name": "Transformer",
        "width": 16,
        "num_layers": 2,
        "context": 3,
        **DROPOUT_OPTIONS,
    },
    "gpt": {
        "name": "GPT",
        "width": 16,
        "num_layers": 2,
        "num_heads": 2,
        "max_length": 32,
        "dropout": 0.0,
    },
}
VARIANTS = {
    **NETWORKS,
    "elman": {"name": "RNN", "width": 16},
    "untied": {"name": "RNN", "width": 16, "num_layers": 2, "tied": False},
    "slow": {"name": "RNN", "width": 16, "embedding_width": 8, "slow_fraction": 0.5},
    "projected": {"name": "RNN", "cell": "lstm", "width": 16, "projection": 8},
    "residual": {"name": "RNN", "cell": "gru", "width": 8, "num_layers": 3, "residual": True},
    "direct": {**NETWORKS["fnn"], "direct": True, "tied": False, "activation": "hard_tanh"},
}


def parametrize_networks(networks):
    return pytest.mark.parametrize("network", networks.values(), ids=list(networks))


def create_model(network, lines):
    tokenizer = tf_nlm.text.WordTokenizer.train(lines)
    lm = tf_nlm.tasks.LanguageModel(deserialize_network(network), tokenizer)
    lm.adapt(lines)
    for weight in lm.weights:
        if "topics" in weight.path or not np.any(weight):  # Zeros would have no effect.
            weight.assign(keras.random.normal(weight.shape, stddev=0.2))
    return lm


def fit_model(lm, lines, epochs):
    """Trains every position embedding, in about as many steps as the other networks take."""
    length = lm.max_length or 8
    lm.fit(lm.dataset(lines, 4, length), epochs=epochs * length // 8, verbose=0)


@parametrize_networks(VARIANTS)
def test_network_is_causal(lines, network):
    lm = create_model(network, lines)
    ids = np.random.default_rng(0).integers(lm.tokenizer.vocabulary_size, size=(2, 9))
    perturbed_ids = ids.copy()
    perturbed_ids[:, 5] = (ids[:, 5] + 1) % lm.tokenizer.vocabulary_size
    before, after = lm(ids).numpy(), lm(perturbed_ids).numpy()
    assert before.shape == (2, 9, lm.tokenizer.vocabulary_size)
    np.testing.assert_array_equal(before[:, :5], after[:, :5])
    assert (np.abs(before - after)[:, 5:7].max(axis=-1) > 1e-6).all()


@parametrize_networks(
    {name: network for name, network in VARIANTS.items() if "max_length" not in network}
)
def test_network_chunked_passes_match_single_pass(lines, network, monkeypatch):
    lm = scale_weights(create_model(network, lines), 2)
    monkeypatch.setattr(tf_nlm.inference.causal_lm, "RECURRENT_WINDOW_LENGTH", 7)
    stream = lm.tokenizer.encode_stream(lines[:9])
    expected = np.exp(-compute_log_probs(lm, stream).mean())
    assert lm.perplexity(lines[:9]) == pytest.approx(expected, rel=1e-5)
    lm.compile()
    result = evaluate(lm, lm.dataset(lines[:9], batch_size=1, sequence_length=5))
    assert result["perplexity"] == pytest.approx(expected, rel=1e-5)
    assert result["loss"] == pytest.approx(np.log(expected), rel=1e-5)


@parametrize_networks(NETWORKS)
def test_decoding_step_after_padded_prompt_matches_full_pass(lines, network):
    lm = scale_weights(create_model(network, lines), 2)
    ids, lengths = np.int32([[0, 3, 4, 5, 6, 7, 8, 9, 0], [0, 5, *[0] * 7], [0] * 9]), [7, 1, 0]
    expected = tf.nn.log_softmax(lm(ids)).numpy()[range(3), lengths]
    actual = lm.runner.compute_next_log_probs(tf.constant(ids), tf.constant(lengths))
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@parametrize_networks(NETWORKS)
def test_network_trains_saves_and_exports(lines, network, tmp_path):
    lm = create_model(network, lines)
    lm.compile(keras.optimizers.Adam(0.02))
    fit_model(lm, lines, epochs=12)
    texts = ["My aunt sat", "", "The old man ate 12"]
    scores, continuations = lm.score(texts), lm.generate(texts)
    assert lm.perplexity(lines) < 2
    assert continuations[::2] == ["on the mat.", "figs, twice!"]

    lm.save(tmp_path / "lm.keras")
    directory = tf_nlm.zoo.save(lm, tmp_path / "model")
    for loaded in (keras.saving.load_model(tmp_path / "lm.keras"), tf_nlm.zoo.load(directory)):
        np.testing.assert_array_equal(loaded([[0, 3, 4, 5]]), lm([[0, 3, 4, 5]]))

    export = tf_nlm.serving.export(lm, tmp_path / "export")
    assert_builtin_ops(export)
    served = tf.saved_model.load(export)
    signatures, text = served.signatures, tf.constant(texts)
    np.testing.assert_allclose(signatures["serving_default"](text)["log_prob"], scores, rtol=1e-4)
    assert [x.decode() for x in signatures["generate"](text)["text"].numpy()] == continuations


@pytest.mark.slow
@parametrize_networks(NETWORKS)
@pytest.mark.parametrize("mode", ["xla", "mixed_bfloat16"])
def test_network_trains_under_xla_and_in_mixed_precision(lines, network, mode):
    keras.config.set_dtype_policy("float32" if mode == "xla" else mode)
    try:
        lm = create_model(network, lines)
    finally:
        keras.config.set_dtype_policy("float32")
    lm.compile(keras.optimizers.Adam(0.02), jit_compile=mode == "xla")
    fit_model(lm, lines, epochs=8)
    assert lm.perplexity(lines) < 3


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("name", ["topics", "rhn", "awd"])
def test_recurrent_network_supports_every_cell(lines, name, cell):
    lm = create_model({**NETWORKS[name], "cell": cell}, lines[:9])
    assert type(lm.network.stack.forwards[0].cell) is CELLS[cell]
    with tf.GradientTape() as tape:
        logits = lm(np.int32([[0, 3, 4, 5]] * 8), training=True)
    assert all(np.any(gradient) for gradient in tape.gradient(logits, lm.trainable_weights))


def test_topic_rnn_infers_topic_of_text():
    choose = np.random.default_rng(0).choice
    topic_words = [[f"{letter}{i}" for i in range(5)] for letter in "abcdefgh"]
    lines = [" ".join(["the", *choose(words, 4)]) for words in topic_words * 4 for _ in range(20)]
    network = tf_nlm.models.TopicRNN(16, topic_context=4, width=4)
    lm = tf_nlm.tasks.LanguageModel(network, tf_nlm.text.WordTokenizer.train(lines))
    lm.adapt(lines)
    texts = ["a0 a1 the a2", "a3 a4 a4 a0", "e0 e1 e2 e3", "the the the the"]
    ids = np.int32([lm.tokenizer.encode(text) for text in texts])
    topics = network.compute_topic_probabilities(ids).numpy()[:, 0]
    assert topics[0].argmax() == topics[1].argmax() != topics[2].argmax()
    np.testing.assert_allclose(topics[3], 1 / 16)


def test_awd_lstm_adds_penalties_only_in_training(lines):
    rates = ("dropout", "layer_dropout", "embedding_dropout", "weight_dropout")
    lm = create_model({**NETWORKS["awd"], **dict.fromkeys(rates, 0.0)}, lines)
    ids, state = np.int32([[0, 3, 4, 5]]), lm.network.initial_state(1)
    hidden = lm.network(ids, state, training=True)[0].numpy()
    expected = 2 * np.mean(hidden**2) + np.mean(np.diff(hidden, axis=1) ** 2)
    assert float(sum(lm.network.losses)) == pytest.approx(expected, rel=1e-5)
    lm.network(ids, state)
    assert not lm.network.losses
