import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import linear_model, metrics

from tf_nlm import layers, losses, models, ops

BINARY_INPUTS = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR = np.array([0, 1, 1, 0])
RNG = np.random.default_rng(0)
POINTS, SEQUENCES = RNG.normal(size=(40, 3)), RNG.normal(size=(2, 4, 8))
LABELS = (POINTS @ [1, -2, 0.5] + RNG.normal(size=40) > 0.5).astype(int)


@pytest.mark.parametrize(
    ("batch_size", "labels"), [(1, LABELS), (32, 2 * LABELS - 1), (7, LABELS > 0)]
)
def test_perceptron_updates_match_scikit_learn(batch_size, labels, tmp_path):
    reference = linear_model.Perceptron(eta0=0.5, max_iter=3, tol=None, shuffle=False)
    reference.fit(POINTS, LABELS)
    model = models.Perceptron(0.5)
    model.fit(POINTS, labels, batch_size, epochs=2, shuffle=False, verbose=0)
    model.save(tmp_path / "a.keras")
    model = keras.saving.load_model(tmp_path / "a.keras")
    model.fit(POINTS, labels, batch_size, shuffle=False, verbose=0)
    np.testing.assert_allclose(
        np.hstack(model.get_weights()), [*reference.coef_[0], *reference.intercept_], 1e-5
    )
    assert model.predict(POINTS, verbose=0).tolist() == reference.predict(POINTS).tolist()
    assert model.evaluate(POINTS, labels, verbose=0) == pytest.approx(
        1 - reference.score(POINTS, LABELS)
    )


def test_perceptron_learns_or_but_xor_requires_mlp():
    error_rates = [
        models.Perceptron().fit(BINARY_INPUTS, labels, epochs=12, verbose=0).history["loss"]
        for labels in (np.array([0, 1, 1, 1]), XOR)
    ]
    assert error_rates[0][-1] == 0 < min(error_rates[1])
    model = models.MLP([8])
    model.compile(keras.optimizers.Adam(0.1), "cross_entropy", metrics=["zero_one"])
    model.fit(np.tile(BINARY_INPUTS, (100, 1)), np.tile(XOR, 100), 8, verbose=0)
    assert model.evaluate(BINARY_INPUTS, XOR, verbose=0, return_dict=True)["zero_one"] == 0


def test_residual_mlp_prevents_vanishing_gradient():
    gradient_norms = []
    for residual in (False, True):
        model, x = models.MLP([3] * 20, activation="sigmoid", residual=residual), tf.ones((1, 3))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        gradient_norms.append(np.linalg.norm(tape.gradient(y, x)))
    assert gradient_norms[0] < 1e-8 < 0.1 < gradient_norms[1]


FORMULAS = {
    "softplus": lambda x: np.log1p(np.exp(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "relu": lambda x: np.maximum(x, 0),
    "gaussian": lambda x: np.exp(-(x**2)),
    "identity": lambda x: x,
}


@pytest.mark.parametrize("name", layers.ACTIVATIONS)
def test_activation_matches_formula_and_finite_differences(name):
    function = layers.get_activation(name)
    np.testing.assert_allclose(function(tf.constant(POINTS)), FORMULAS[name](POINTS), 1e-6)
    assert ops.gradient_errors(function, POINTS)["input 0"] < 1e-7


def test_losses_match_reference_values():
    signs, scores = 2.0 * LABELS - 1, POINTS[:, 0]
    expected = {
        "zero_one": metrics.zero_one_loss(LABELS, scores > 0),
        "hinge": metrics.hinge_loss(signs, scores),
        "absolute": metrics.mean_absolute_error(signs, scores),
        "logistic": metrics.log_loss(LABELS, FORMULAS["sigmoid"](scores)),
        "squared": metrics.mean_squared_error(signs, scores),
        "exponential": np.mean(np.exp(-signs * scores)),
    }
    actual = {x: np.mean(losses.get_loss(x)(signs[:, None], scores[:, None])) for x in expected}
    assert actual == pytest.approx(expected, rel=1e-5)
    logits = np.stack([0 * scores, scores], 1)
    assert float(losses.get_loss("cross_entropy")(LABELS, logits)) == pytest.approx(
        expected["logistic"], 1e-5
    )


@pytest.mark.parametrize("name", sorted(losses.LOSSES.keys() - {"zero_one"}))
def test_mlp_trains_with_named_loss_and_reloads(name, tmp_path):
    model = models.MLP([8, 8], 2 if name == "cross_entropy" else 1, "gaussian", residual=True)
    model.compile(keras.optimizers.Adam(0.03), name, metrics=[name])
    history = model.fit(POINTS, LABELS, 8, epochs=6, verbose=0).history
    assert history["loss"][-1] < 0.8 * history["loss"][0]
    model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded.evaluate(POINTS, LABELS, verbose=0) == pytest.approx(
        model.evaluate(POINTS, LABELS, verbose=0)
    )
    scores = np.float32(model(POINTS))
    labels = LABELS if name == "cross_entropy" else LABELS[:, None]
    assert ops.gradient_errors(losses.get_loss(name), labels, scores, step=1e-3)["input 1"] < 0.02


def test_mlp_unknown_name_error_includes_suggestion():
    with pytest.raises(ValueError, match="did you mean 'gaussian'"):
        models.MLP(activation="gausian")
    with pytest.raises(ValueError, match="did you mean 'logistic'"):
        models.MLP().compile("sgd", "logistc")


def test_gradient_errors_detects_wrong_gradient_and_restores_weights():
    @tf.custom_gradient
    def square(x):
        return x * x, lambda upstream: 2.1 * x * upstream

    layer = keras.layers.Dense(2, square)
    layer.build((None, 3))
    initial_weights = layer.get_weights()
    assert min(ops.gradient_errors(layer, np.float32(POINTS)).values()) > 0.04
    np.testing.assert_equal(layer.get_weights(), initial_weights)
    assert ops.gradient_errors(tf.stop_gradient, [1.0, 2.0]) == {"input 0": 1}


LAYERS = {
    **{cell: lambda cell=cell: layers.Recurrent(cell, 5) for cell in layers.CELLS},
    "stack": lambda: layers.RecurrentStack("lstm", [4, 4], residual=True, bidirectional=True),
    "linear": lambda: layers.Linear(5, "gelu"),
    "norm": layers.LayerNorm,
    "attention": lambda: layers.Attention(8, 2, causal=True),
    "block": lambda: layers.TransformerBlock(8, 2),
    "head": lambda: layers.VocabularyHead(7),
    "mlp": lambda: models.MLP([8, 4], residual=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_gradients_match_finite_differences(name):
    errors = ops.gradient_errors(LAYERS[name](), np.float32(SEQUENCES), most_entries=4)
    assert len(errors) > 1
    assert max(errors.values()) < 5e-3, errors


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fused_loss_gradients_match_finite_differences(reduction, path):
    def loss(labels, hidden, table, bias):
        options = {"label_smoothing": 0.1, "z_loss": 0.01, "reduction": reduction}
        return ops.linear_cross_entropy(labels, hidden, table, bias=bias, **options)

    inputs = map(np.float32, (POINTS[:3], POINTS[3:10], POINTS[:7, 0]))
    assert max(ops.gradient_errors(loss, [1, -100, 6], *inputs).values()) < 2e-3
