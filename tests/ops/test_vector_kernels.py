"""The word2vec and GloVe training steps, and the Keras heads that define word2vec's loss."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import assert_close, create_word2vec_examples
from tf_nlm.layers import HierarchicalSoftmax, NegativeSampling
from tf_nlm.ops import word_vectors

COUNTS = [40, 20, 9, 9, 5, 2, 1, 1, 0]


def create_embeddings(row_count, width=32, seed=0):
    return tf.Variable(
        np.random.default_rng(seed).normal(0, 0.4, (row_count, width)).astype("float32")
    )


@pytest.fixture
def batch_size_one(monkeypatch):
    monkeypatch.setattr(word_vectors.portable, "PORTABLE_BATCH_SIZE", 1)


@pytest.mark.parametrize("cbow", [False, True])
@pytest.mark.parametrize("head_type", [NegativeSampling, HierarchicalSoftmax])
def test_word2vec_step_matches_gradient_descent_on_keras_head(
    path, batch_size_one, head_type, cbow
):
    head = head_type(COUNTS)
    examples = create_word2vec_examples(14, len(COUNTS))
    head.build((None, 32))
    head.table.assign(create_embeddings(head.table.shape[0], seed=1))
    examples["decisions"] = head.decisions(examples["words"]).numpy()
    inputs, outputs = create_embeddings(len(COUNTS)), tf.Variable(head.table.numpy())
    word_vectors.create_word2vec_step(inputs, outputs, cbow, max_threads=1)(*examples.values())

    expected = create_embeddings(len(COUNTS))
    for position, (word, start, end, binary_targets, learning_rate) in enumerate(
        zip(*examples.values(), strict=True)
    ):
        context = [examples["words"][index] for index in range(start, end) if index != position]
        if not context:
            continue
        head.decisions = lambda labels, binary_targets=binary_targets: tf.tile(
            [binary_targets], [len(labels), 1]
        )
        with tf.GradientTape() as tape:
            hidden = tf.gather(expected, context)
            hidden = tf.reduce_mean(hidden, 0, keepdims=True) if cbow else hidden
            loss = head.loss([word] * len(hidden), hidden)
        grad_inputs, grad_table = tape.gradient(loss, [expected, head.table.value])
        expected.assign_sub(
            learning_rate * (len(context) if cbow else 1) * tf.convert_to_tensor(grad_inputs)
        )
        head.table.assign_sub(learning_rate * grad_table)
    assert_close([inputs.numpy(), outputs.numpy()], [expected.numpy(), head.table.numpy()])
    assert np.abs(inputs - create_embeddings(len(COUNTS))).max() > 0.05


def test_glove_step_matches_adagrad_on_weighted_squared_error(path, batch_size_one):
    generator = np.random.default_rng(0)
    cooccurrences = generator.integers([0, 4], [4, 8], (12, 2), "int32")
    targets, weights = generator.uniform(0.1, 1, (2, 12)).astype("float32")
    embeddings = create_embeddings(8)
    bias_and_accumulator = tf.Variable(np.tile(np.float32([0.1, 0.5]), (8, 1)))
    run_step = word_vectors.create_glove_step(embeddings, bias_and_accumulator, 0.2, max_threads=1)
    losses = run_step(cooccurrences, targets, weights)

    with_bias = np.concatenate([create_embeddings(8), np.full((8, 1), 0.1)], axis=1)
    accumulators = np.full(8, 0.5)
    expected = []
    for cooccurrence, target, weight in zip(cooccurrences, targets, weights, strict=True):
        pair = tf.Variable(with_bias[cooccurrence])
        with tf.GradientTape() as tape:
            prediction = tf.tensordot(pair[0, :-1], pair[1, :-1], 1) + pair[0, -1] + pair[1, -1]
            half_loss = weight * (prediction - target) ** 2 / 2
        gradient = tape.gradient(half_loss, pair).numpy()
        accumulators[cooccurrence] += np.sum(gradient**2, axis=1) / 32
        with_bias[cooccurrence] -= 0.2 * gradient / np.sqrt(accumulators[cooccurrence, None])
        expected.append(2 * half_loss.numpy())
    actual = embeddings.numpy(), *bias_and_accumulator.numpy().T, losses.numpy()
    assert_close(
        actual, [with_bias[:, :-1], with_bias[:, -1], accumulators, np.array(expected)], 1e-5
    )


def test_word2vec_step_preserves_previously_read_tensors():
    inputs = create_embeddings(5)
    initial_values = tf.raw_ops.ReadVariableOp(resource=inputs.handle, dtype=tf.float32)
    word_vectors.create_word2vec_step(inputs, create_embeddings(5), False)(
        *create_word2vec_examples(9, 5).values()
    )
    np.testing.assert_array_equal(initial_values, create_embeddings(5))
    assert np.abs(inputs - initial_values).max() > 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("words", 5, "words holds 5"),
        ("words", -1, "words holds -1"),
        ("decisions", 10, "decisions holds 10"),
        ("starts", -1, "window 0"),
        ("stops", 201, "window 0"),
        ("stops", 131, "at most 128"),
    ],
)
def test_word2vec_step_rejects_out_of_range_index(name, value, message):
    examples = create_word2vec_examples(200, 5)
    examples[name][0] = value
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        word_vectors.create_word2vec_step(create_embeddings(5), create_embeddings(5), False)(
            *examples.values()
        )


def test_steps_reject_invalid_embeddings_and_cooccurrences():
    examples = create_word2vec_examples(9, 5).values()
    for tables, message in [
        ((create_embeddings(5, 20), create_embeddings(5, 20)), "multiple of 16"),
        ((create_embeddings(5), create_embeddings(5, 16)), "outputs must have shape"),
        ((create_embeddings(5), tf.Variable(np.zeros((5, 32)))), "float32"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            word_vectors.create_word2vec_step(*tables, False)(*examples)
    with pytest.raises(tf.errors.InvalidArgumentError, match="cells holds 5"):
        word_vectors.create_glove_step(create_embeddings(5), create_embeddings(5, 2), 0.1)(
            [[0, 5]], [0.0], [1.0]
        )


def test_negative_samples_follow_counts_to_power_three_quarters():
    binary_targets = NegativeSampling(COUNTS, 10, seed=1).decisions(tf.fill([20_000], 1)).numpy()
    assert (binary_targets[:, 0] == 3).all()
    noise = binary_targets[:, 1:].ravel()
    assert 2 not in noise  # The word itself.
    frequencies = np.bincount(np.where(noise < 0, 1, noise // 2), minlength=9) / len(noise)
    expected = np.power(COUNTS, 0.75)
    np.testing.assert_allclose(frequencies, expected / expected.sum(), atol=0.003)
    assert frequencies[-1] == 0


def test_hierarchical_softmax_uses_huffman_tree_and_is_normalized():
    from gensim.models import Word2Vec

    counts = np.random.default_rng(0).zipf(1.5, 200)
    reference = Word2Vec(hs=1, min_count=1)
    reference.build_vocab_from_freq({str(word): int(count) for word, count in enumerate(counts)})
    lengths = [len(reference.wv.get_vecattr(str(word), "code")) for word in range(200)]
    head, hidden = HierarchicalSoftmax(counts), create_embeddings(200, 8)
    assert (head.decisions(tf.range(200)).numpy() >= 0).sum(1) @ counts == lengths @ counts
    head.build(hidden.shape)
    head.table.assign(create_embeddings(199, 8, seed=1))
    log_probs = head(hidden).numpy()
    np.testing.assert_allclose(np.exp(log_probs).sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(head.loss(np.arange(200), hidden), -log_probs.diagonal(), rtol=1e-5)
    assert head.loss([-100], hidden[:1]) == 0
    for label in (-1, 200):
        with pytest.raises(tf.errors.InvalidArgumentError):
            head.loss([label], hidden[:1])


@keras.saving.register_keras_serializable("tests")
class NextIdModel(keras.Model):
    def __init__(self, head_type, **kwargs):
        super().__init__(**kwargs)
        self.head_type = head_type
        self.embedding = keras.layers.Embedding(9, 8)
        self.head = {"tree": HierarchicalSoftmax, "noise": NegativeSampling}[head_type](COUNTS)
        self.head.build((None, 8))

    def get_config(self):
        return {"head_type": self.head_type}

    def call(self, ids):
        return self.embedding(ids)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean(self.head.loss(y, y_pred))


@pytest.mark.parametrize(("head_type", "jit_compile"), [("tree", False), ("noise", True)])
def test_head_trains_and_saves_in_user_model(head_type, jit_compile, tmp_path):
    model, ids = NextIdModel(head_type), np.arange(400).reshape(-1, 4) % 8
    model.compile(keras.optimizers.Adam(0.1), jit_compile=jit_compile)
    model.fit(ids, (ids + 1) % 8, batch_size=5, epochs=4, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.head(loaded(np.arange(8))).numpy().argmax(1).tolist() == [1, 2, 3, 4, 5, 6, 7, 0]
    assert type(model.head).from_config(model.head.get_config()).counts.tolist() == COUNTS
