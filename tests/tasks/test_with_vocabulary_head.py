"""The loss and `WithVocabularyHead` in custom models, compared with built-in Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import (
    ROOT,
    assert_builtin_ops,
    assert_close,
    compute_with_gradients,
    get_graph_nodes,
    run_python,
)
from tests.helpers.user_models import CLASSES, IDS, LABELS, RANDOM, WIDTH, Subclassed
from tf_nlm.losses import SparseCategoricalCrossentropy
from tf_nlm.tasks import WithVocabularyHead

KerasLoss = keras.losses.SparseCategoricalCrossentropy


@keras.saving.register_keras_serializable("tests")
class MaskKeepingGRU(keras.layers.GRU):
    """Keras 3.16's recurrent layers drop the mask otherwise."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.supports_masking = True


def create_body(body_type):
    if body_type == "subclassed":
        body = Subclassed()
        return body, body.embedding
    embedding = keras.layers.Embedding(CLASSES, WIDTH, mask_zero=True)
    recurrent = MaskKeepingGRU(WIDTH, return_sequences=True)
    if body_type == "sequential":
        return keras.Sequential([embedding, recurrent]), embedding
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, recurrent(embedding(ids))), embedding


def add_dense_head(body):
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, keras.layers.Dense(CLASSES)(body(ids)))


def fit_model(model, loss, **options):
    model.compile(keras.optimizers.SGD(0.5), loss, **options)
    return model.fit(IDS, LABELS, batch_size=12, epochs=3, shuffle=False, verbose=0).history


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum", None]
)
@pytest.mark.parametrize(
    "options", [{}, {"ignore_class": 3}, {"ignore_class": 0, "label_smoothing": 0.2}], ids=str
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_loss_matches_keras(reduction, options, is_masked):
    weights, logits = RANDOM.random((12, 6), "f"), RANDOM.normal(size=(12, 6, CLASSES)).astype("f")

    def compute_results(loss_class):
        def compute_loss(logits):
            if is_masked:
                logits._keras_mask = tf.constant(IDS != 0)
            return loss_class(from_logits=True, reduction=reduction, **options)(
                LABELS, logits, weights
            )

        return compute_with_gradients(compute_loss, logits)

    assert_close(compute_results(SparseCategoricalCrossentropy), compute_results(KerasLoss))


def test_loss_accepts_keras_layouts():
    logits, reference = keras.random.normal((12, 6, CLASSES)), KerasLoss(from_logits=True)
    actual = [
        SparseCategoricalCrossentropy()(LABELS[..., None], logits),
        SparseCategoricalCrossentropy(axis=1)(LABELS * 1.0, tf.transpose(logits, [0, 2, 1])),
    ]
    assert_close(actual, [reference(LABELS, logits)] * 2)


def test_loss_rejects_probabilities():
    with pytest.raises(ValueError, match="takes logits"):
        SparseCategoricalCrossentropy(from_logits=False)


@pytest.mark.parametrize("jit_compile", [False, True, "auto"])
def test_loss_trains_saves_and_exports_like_builtin_loss(jit_compile, tmp_path):
    model = add_dense_head(create_body("functional")[0])
    initial_weights = model.get_weights()
    expected = (
        fit_model(model, KerasLoss(from_logits=True), metrics=["accuracy"]),
        model.get_weights(),
    )
    model.set_weights(initial_weights)
    history = fit_model(
        model,
        SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=jit_compile,
    )
    np.testing.assert_allclose(list(history.values()), list(expected[0].values()), rtol=1e-5)
    assert_close(model.get_weights(), expected[1], 1e-5)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(IDS, LABELS, verbose=0) == pytest.approx(
        model.evaluate(IDS, LABELS, verbose=0)
    )
    model.export(tmp_path / "export", verbose=False)
    assert_builtin_ops(tmp_path / "export")


@pytest.mark.parametrize(
    ("body_type", "jit_compile"),
    [("functional", False), ("functional", True), ("subclassed", "auto")],
)
def test_wrapper_trains_like_dense_layer_with_builtin_loss(body_type, jit_compile):
    body, _ = create_body(body_type)
    wrapped = WithVocabularyHead(body, CLASSES)
    wrapped(IDS)
    reference = keras.Sequential(
        [
            *([body.embedding, body.dense] if body_type == "subclassed" else [body]),
            keras.layers.Dense(CLASSES),
        ]
    )
    reference(IDS)
    reference.layers[-1].set_weights([wrapped.head.table.numpy().T, wrapped.head.bias])
    initial_weights = body.get_weights()
    fit_model(reference, KerasLoss(from_logits=True))
    expected = reference.predict(IDS, verbose=0)
    body.set_weights(initial_weights)
    fit_model(wrapped, None, jit_compile=jit_compile)
    assert_close([wrapped.predict(IDS, verbose=0)], [expected], 1e-5)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, expected).numpy()[IDS != 0]
    assert wrapped.evaluate(IDS, LABELS, batch_size=5, verbose=0) == pytest.approx(
        [losses.mean(), np.exp(losses.mean())], rel=1e-5
    )


@pytest.mark.parametrize("body_type", ["functional", "sequential", "subclassed"])
@pytest.mark.parametrize("tied", [True, False])
def test_wrapper_saves_reloads_and_exports(body_type, tied, tmp_path):
    body, embedding = create_body(body_type)
    model = WithVocabularyHead(
        body, **({"tied_to": embedding} if tied else {"vocabulary_size": CLASSES})
    )
    fit_model(model, None)
    assert len(model.weights) == len(body.weights) + (1 if tied else 2)
    graph = tf.function(model.train_step).get_concrete_function((IDS, LABELS)).graph
    assert "TfNlmLinearCrossEntropy" in {node.op for node in get_graph_nodes(graph.as_graph_def())}

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for instance in (model, loaded):
        instance.train_on_batch(IDS, LABELS)
    assert_close(loaded.get_weights(), model.get_weights())
    model.export(tmp_path / "export", verbose=False)
    assert_builtin_ops(tmp_path / "export")
    exported = tf.saved_model.load(tmp_path / "export")
    assert_close([exported.serve(IDS[:2])], [model(IDS[:2])])


@pytest.mark.parametrize("use_wrapper", [False, True])
def test_mixed_float16_with_loss_scaling_matches_float32(use_wrapper):
    def train_weights(policy):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(policy)
        try:
            body = create_body("functional")[0]
            model = WithVocabularyHead(body, CLASSES) if use_wrapper else add_dense_head(body)
            fit_model(model, SparseCategoricalCrossentropy())
        finally:
            keras.config.set_dtype_policy("float32")
        assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
            policy != "float32"
        )
        return model.get_weights()

    assert_close(train_weights("mixed_float16"), train_weights("float32"), 5e-3)


def test_loss_and_wrapper_run_inside_xla_function():
    model = WithVocabularyHead(create_body("functional")[0], CLASSES)
    expected = KerasLoss(from_logits=True)(LABELS, tf.identity(model(IDS)).numpy())

    @tf.function(jit_compile=True)
    def compute_losses(ids):
        logits = tf.reshape(model(ids), [-1, CLASSES])
        return [
            model.head.loss(LABELS, model.body(ids)),
            SparseCategoricalCrossentropy()(LABELS.ravel(), logits),
        ]

    assert_close(compute_losses(IDS), [expected] * 2)


def test_wrapper_with_label_smoothing_reports_no_perplexity():
    model, loss = WithVocabularyHead(Subclassed(), CLASSES), KerasLoss(True, label_smoothing=0.2)
    model.compile("sgd", loss)
    expected = loss(LABELS[IDS != 0], model(IDS).numpy()[IDS != 0])
    result = model.evaluate(IDS, LABELS, verbose=0, return_dict=True)
    assert result == pytest.approx({"loss": float(expected)}, rel=1e-5)


def test_wrapper_on_two_replicas_with_uneven_tokens_matches_single_replica():
    code = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras
from tests.helpers.support import assert_close
from tests.helpers.user_models import CLASSES, IDS, LABELS, Subclassed
from tf_nlm.tasks import WithVocabularyHead
weights = []
for strategy in (tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model = WithVocabularyHead(Subclassed(), CLASSES)
        model(IDS)
        model.compile(keras.optimizers.SGD(0.5))
    model.fit(IDS, LABELS, batch_size=12, epochs=3, shuffle=False, verbose=0)
    weights.append(model.get_weights())
assert_close(*weights, 1e-5)
"""
    run_python(code, cwd=ROOT)


def test_wrapper_rejects_invalid_arguments():
    body, embedding = create_body("functional")
    with pytest.raises(ValueError, match="vocabulary_size"):
        WithVocabularyHead(body)
    with pytest.raises(ValueError, match="inside the body"):
        WithVocabularyHead(body, tied_to=keras.layers.Embedding(3, 3))
    with pytest.raises(ValueError, match="tied table must have shape"):
        WithVocabularyHead(keras.Sequential([body, keras.layers.Dense(3)]), tied_to=embedding)(IDS)


def test_cuda_kernels_disable_automatic_xla(monkeypatch):
    assert WithVocabularyHead(Subclassed(), CLASSES).head.supports_jit
    monkeypatch.setenv("TF_NLM_KERNELS", "cuda")
    assert not WithVocabularyHead(Subclassed(), CLASSES).head.supports_jit
