"""Scoring, training and saving, on small networks."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import (
    assert_builtin_ops,
    compute_log_probs,
    create_language_model,
    evaluate,
    get_graph_nodes,
    run_python,
    scale_weights,
)
from tf_nlm.inference.causal_lm import RECURRENT_WINDOW_LENGTH
from tf_nlm.layers.weight_names import get_named_weights


def test_evaluate_scores_each_token_once_for_any_batch_size(lines):
    lm = scale_weights(create_language_model(lines))
    lm.compile()
    stream = lm.tokenizer.encode_stream(lines)
    inputs = np.insert(stream[:-1], 0, lm.tokenizer.eos_id)
    for batch_size in (3, 7, 300, 2000, 2):
        length = -(-len(stream) // batch_size)
        ids, labels = (np.resize(x, (batch_size, length)) for x in (inputs, stream))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, lm(ids)).numpy()
        loss = evaluate(lm, lm.dataset(lines, batch_size, sequence_length=2))["loss"]
        assert loss == pytest.approx(losses.ravel()[: len(stream)].mean(), rel=1e-5)


def test_state_carries_only_between_consecutive_windows(lines):
    lm = scale_weights(create_language_model(lines))
    lm.compile()
    windows = lm.dataset(lines, 4, 3)
    stateless = windows.map(lambda x, y: (x["ids"], y))
    assert evaluate(lm, windows)["loss"] != pytest.approx(evaluate(lm, stateless)["loss"], rel=1e-4)
    assert evaluate(lm, windows.shard(2, 1)) == pytest.approx(evaluate(lm, stateless.shard(2, 1)))
    evaluate(lm, windows.take(2))
    assert evaluate(lm, windows.skip(2).take(1)) == pytest.approx(
        evaluate(lm, stateless.skip(2).take(1))
    )


def test_evaluate_grows_state_buffer_during_fit(lm, lines):
    larger_dataset = create_language_model(lines).dataset(lines, batch_size=9)
    results = []
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: results.append(evaluate(lm, larger_dataset)["loss"])
    )
    lm.compile()
    lm.fit(lm.dataset(lines, batch_size=2), epochs=2, callbacks=[callback], verbose=0)
    assert results[1] < results[0]


def test_state_resets_between_epochs_and_before_validation(lines):
    lm = scale_weights(create_language_model(lines))
    lm.compile(keras.optimizers.SGD(0.0))
    dataset = lm.dataset(lines[:20], 4, 3)
    history = lm.fit(dataset, validation_data=dataset, epochs=2, verbose=0).history
    assert history["loss"] + history["val_loss"] == pytest.approx([history["loss"][0]] * 4)
    assert len(lm.weights) == 5


@pytest.mark.parametrize(
    "loss",
    [
        None,
        "sparse_categorical_crossentropy",
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
)
def test_fit_runs_fused_op_without_logits(lm, lines, loss):
    lm.compile("adam", loss)
    batch = next(iter(lm.dataset(lines, 5, 7)))
    for step in (lm.train_step, lm.test_step):
        graph = tf.function(step).get_concrete_function(batch).graph
        assert "TfNlmLinearCrossEntropy" in {
            node.op for node in get_graph_nodes(graph.as_graph_def())
        }
        shapes = [
            tuple(x.shape) for op in graph.get_operations() for x in op.outputs if x.shape.rank
        ]
        assert not {(5, 7, lm.tokenizer.vocabulary_size), (35, lm.tokenizer.vocabulary_size)} & set(
            shapes
        )


@pytest.mark.parametrize(
    "mode", [{}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}], ids=str
)
def test_fit_equals_truncated_backpropagation_on_plain_logits(lines, mode):
    lm = create_language_model(lines, cell="lstm")
    initial_weights, dataset = lm.get_weights(), lm.dataset(lines[:7], 3, 4)
    state = lm.network.initial_state(3)
    for x, labels in dataset:
        with tf.GradientTape() as tape:
            hidden, state = lm.network(x["ids"], state)
            label_mask = labels != -100
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(
                    labels[label_mask], lm.head(hidden)[label_mask]
                )
            )
        for weight, gradient in zip(lm.weights, tape.gradient(loss, lm.weights), strict=True):
            weight.assign_sub(gradient)
    expected = lm.get_weights()
    lm.set_weights(initial_weights)
    lm.compile(keras.optimizers.SGD(1.0), **mode)
    lm.fit(dataset, verbose=0)
    for weight, value in zip(lm.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight, value, atol=2e-6)


def test_padding_changes_neither_loss_nor_gradient(lm):
    ids, labels = np.array([[0, 3, 4]]), np.array([[3, 4, 0]])  # The real end has id 0.
    padded_ids, padded_labels = (np.pad(x, [(0, 1), (0, 2)]) for x in (ids, labels))
    weights = np.pad(np.ones((1, 3)), [(0, 1), (0, 2)])
    initial_weights, results = lm.get_weights(), []
    lm.compile(keras.optimizers.SGD(1.0))
    for batch in [
        (ids, labels),
        (padded_ids, padded_labels, weights),
        (padded_ids, np.where(weights, padded_labels, -100)),
    ]:
        lm.set_weights(initial_weights)
        logs = lm.train_on_batch(*batch)
        results.append(np.concatenate([logs, *map(np.ravel, lm.get_weights())]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6, rtol=1e-6)


def test_perplexity_weights_batches_by_their_tokens(trained, lines):
    lm = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(trained))
    lm.set_weights(trained.get_weights())
    sentences = [
        [*lm.tokenizer.encode(text), 0] for text in (lines[0], "figs", "cat The The , sat !")
    ]
    batches = [([[0, *ids[:-1]]], [ids]) for ids in sentences]
    spec = tf.TensorSpec([None, None], "int64")
    lm.compile()
    result = evaluate(
        lm,
        tf.data.Dataset.from_generator(lambda: batches, output_signature=(spec, spec)).apply(
            tf.data.experimental.assert_cardinality(3)
        ),
    )
    expected = np.exp(-np.concatenate([compute_log_probs(lm, ids) for ids in sentences]).mean())
    assert result["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_custom_loss_and_metrics_receive_logits_without_padding(lines):
    lm = scale_weights(create_language_model(lines))
    ids, labels = np.array([[0, 3, 4, 5]]), np.array([[3, 4, 0, -100]])
    logits = lm(ids).numpy()[0]
    labels[0, 0] = logits[0].argmax()
    lm.compile(loss=lambda y, logits: keras.ops.max(logits, axis=-1), metrics=["accuracy"])
    result = evaluate(lm, ids, labels)
    assert result["loss"] == pytest.approx(logits[:3].max(-1).mean(), rel=1e-5)
    assert result["accuracy"] == pytest.approx((logits.argmax(-1) == labels[0])[:3].mean())
    lm.compile()
    assert evaluate(lm, ids, labels) == pytest.approx(
        {"loss": np.log(result["perplexity"]), "perplexity": result["perplexity"]}
    )


@pytest.mark.parametrize(
    ("optimizer", "gradient"), [("adamw", "exact"), ("muon", "sampled"), ("rmsprop", "sampled")]
)
def test_fit_learns_with_standard_optimizers_and_callbacks(lines, tmp_path, optimizer, gradient):
    lm = create_language_model(
        lines, gradient, dropout=0.1, embedding_dropout=0.05, weight_dropout=0.1
    )
    before, dataset = lm.perplexity(lines), lm.dataset(lines, 4, 8)
    lm.compile(keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.02}}))
    callbacks = [
        keras.callbacks.EarlyStopping(
            "val_perplexity", mode="min", patience=2, restore_best_weights=True
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    lm.fit(dataset, validation_data=dataset, epochs=4, callbacks=callbacks, verbose=0)
    assert lm.perplexity(lines) < before / 5
    assert keras.saving.load_model(tmp_path / "best.keras").perplexity(lines) == pytest.approx(
        lm.perplexity(lines)
    )
    assert "val_perplexity" in (tmp_path / "log.csv").read_text()


@pytest.mark.parametrize("tied", [True, False])
def test_gradient_clipping_handles_repeated_ids(lines, tied):
    lm = create_language_model(lines, tied=tied)
    before = lm.get_weights()
    lm.compile(keras.optimizers.SGD(1.0, global_clipnorm=0.1))
    lm.train_on_batch(np.full((4, 6), 3), np.full((4, 6), 5))
    step = [np.ravel(a - b) for a, b in zip(before, lm.get_weights(), strict=True)]
    assert np.linalg.norm(np.concatenate(step)) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_fit_learns_in_mixed_precision(lines, policy):
    keras.config.set_dtype_policy(policy)
    try:
        lm = create_language_model(lines, dropout=0.1, embedding_dropout=0.1, weight_dropout=0.1)
    finally:
        keras.config.set_dtype_policy("float32")
    lm.compile(keras.optimizers.Adam(0.03))
    assert isinstance(lm.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )
    lm.fit(lm.dataset(lines, 4, 8), epochs=3, verbose=0)
    assert lm.perplexity(lines) < 3
    assert lm.generate(["My aunt sat"]) == ["on the mat."]


def test_score_is_independent_of_batching(trained, lines):
    texts = [lines[0], "", "cat", " ".join(lines[:4]), "sleeps . The"]
    expected = [
        compute_log_probs(trained, [*trained.tokenizer.encode(text), 0]).sum() for text in texts
    ]
    np.testing.assert_allclose(trained.score(texts), expected, rtol=1e-5)
    np.testing.assert_allclose([trained.score(iter([x]))[0] for x in texts], expected, rtol=1e-5)
    assert trained.score([]).shape == (0,)


def test_recurrent_state_carries_across_windows_of_long_text(trained, lines):
    text = " ".join(lines * 6) + " My aunt sat"
    ids = trained.tokenizer.encode(text)
    assert len(ids) > RECURRENT_WINDOW_LENGTH
    expected = compute_log_probs(trained, [*ids, 0]).sum(dtype=np.float64)
    assert trained.score([text, "cat"])[0] == pytest.approx(expected, rel=1e-4)
    padded = np.int32([[0, *ids[: RECURRENT_WINDOW_LENGTH + 2], 0]])
    actual = trained.runner.compute_next_log_probs(
        tf.constant(padded), tf.constant([RECURRENT_WINDOW_LENGTH + 2])
    )
    np.testing.assert_allclose(actual, tf.nn.log_softmax(trained(padded)[:, -2]), atol=1e-4)


def test_unknown_words_are_counted_and_split_unk_probability(trained):
    result = trained.measure(["The zebra sleeps.", "", "  "])
    assert (result.tokens, result.oov) == (5, 1)
    log_prob = -np.log(result.perplexity) * result.tokens
    assert trained.score(["The zebra sleeps."])[0] == pytest.approx(
        log_prob - np.log(trained.tokenizer.vocabulary_size), rel=1e-5
    )


def test_new_lengths_do_not_retrace(lm):
    for length, rows in itertools.product((1, 4, 9), (1, 3)):
        texts = ["cat " * length] * rows
        lm.score(texts), lm.perplexity(texts), lm.generate(texts, temperature=1.0, seed=length)
    assert len(lm.function_cache) == 3  # Each is one trace.


@pytest.mark.parametrize(
    "imports", ["tf_nlm, keras", "keras, tf_nlm", "tf_nlm, tensorflow, keras", "tf_nlm.ops, keras"]
)
def test_keras_file_loads_in_new_process_with_tied_weights(trained, tmp_path, imports):
    trained.save(tmp_path / "lm.keras")
    code = f"""
import sys, {imports}
lm = keras.saving.load_model(sys.argv[1])
print(lm.score(["A dog said 你好。"])[0], int(lm.optimizer.iterations))
lm.fit(lm.dataset(["The cat sleeps."]), verbose=0)
assert lm.head.table is lm.network.embedding.embeddings
print(len(lm.weights))
"""
    output = run_python(code, tmp_path / "lm.keras")
    score, iterations, weights = map(float, output.stdout.split())
    assert score == pytest.approx(trained.score(["A dog said 你好。"])[0])
    assert (iterations, weights) == (int(trained.optimizer.iterations), 8)
    assert "Warning" not in output.stderr


def test_keras_export_uses_builtin_ops(trained, tmp_path):
    trained.export(tmp_path, verbose=False)
    assert_builtin_ops(tmp_path)
    ids = np.int32([[0, 3, 4], [5, 6, 7]])
    exported = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(exported.serve(ids), trained(ids), atol=1e-5)
    np.testing.assert_allclose(trained.predict(ids, verbose=0), trained(ids), atol=1e-5)


def test_invalid_input_raises_descriptive_error(lm, lines):
    for method in (lm.score, lm.perplexity, lm.generate, lm.dataset):
        with pytest.raises(TypeError, match="list of strings"):
            method("one string")
    for method in (lm.perplexity, lm.dataset):
        with pytest.raises(ValueError, match="empty"):
            method(["", " "])
    with pytest.raises(ValueError, match="batch_size"):
        lm.dataset(lines, batch_size=0)
    for ids in (np.zeros(3, int), np.zeros((1, 3), "f"), np.zeros((1, 0), int)):
        with pytest.raises(ValueError, match=r"integer ids of shape \[batch, time\]"):
            lm(ids)
    for invalid_id in (-1, 999):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"{invalid_id} is not in"):
            lm([[0, invalid_id]])
    lm.compile()
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"label 999 .* outside the vocabulary"
    ):
        lm.train_on_batch(np.zeros((1, 2), int), np.array([[1, 999]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="labels must have shape"):
        lm.train_on_batch(np.zeros((1, 3), int), np.zeros((1, 2), int))
    with pytest.raises(ValueError, match="built for"):
        tf_nlm.tasks.LanguageModel(lm.network, tf_nlm.text.WordTokenizer.train(["a"]))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_gives_same_weights_on_other_backends(lines, tmp_path, backend):
    lm = create_language_model(lines, cell="lstm")
    tf_nlm.zoo.save(lm, tmp_path / "start")
    code = """
import sys
sys.modules["tensorflow"] = None
import keras, tf_nlm
lm = tf_nlm.zoo.load(sys.argv[1] + "/start")
lm.compile(keras.optimizers.SGD(1.0))
lm.fit(lm.dataset(sys.argv[2:], 3, 4), epochs=2, verbose=0)
tf_nlm.zoo.save(lm, sys.argv[1] + "/end")
"""
    run_python(code, tmp_path, *lines[:9], env={"KERAS_BACKEND": backend})
    lm.compile(keras.optimizers.SGD(1.0))
    lm.fit(lm.dataset(lines[:9], 3, 4), epochs=2, verbose=0)
    backend_weights = get_named_weights(tf_nlm.zoo.load(tmp_path / "end").network)
    for name, weight in get_named_weights(lm.network).items():
        np.testing.assert_allclose(backend_weights[name], weight, atol=1e-5)
