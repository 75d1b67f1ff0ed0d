"""Both cross-entropy ops, native and portable, against built-in TensorFlow ops in float64."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.support import (
    assert_close,
    compute_reference_linear_losses,
    compute_reference_losses,
    compute_relative_error,
    compute_with_gradients,
    create_loss_inputs,
)
from tf_nlm.ops import linear_cross_entropy, softmax_cross_entropy
from tf_nlm.ops.cross_entropy import portable

OPTIONS = [{}, {"label_smoothing": 0.1}, {"z_loss": 0.01}, {"label_smoothing": 0.3, "z_loss": 0.1}]


def create_linear_loss(labels, **options):
    return lambda hidden, table, bias, weights=None: linear_cross_entropy(
        labels, hidden, table, bias=bias, weights=weights, **options
    )


def create_reference_linear_loss(labels, reduction="mean", **options):
    def compute_loss(hidden, table, bias, weights=1.0):
        weights = weights * tf.cast(labels != -100, hidden.dtype)
        losses = compute_reference_linear_losses(labels, hidden, table, bias, **options) * weights
        if reduction == "none":
            return losses
        return tf.reduce_sum(losses) / (tf.reduce_sum(weights) if reduction == "mean" else 1)

    return compute_loss


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_softmax_loss_matches_reference_with_upstream_gradients(path, options):
    labels, hidden, table, _, upstream = create_loss_inputs(37, 8, 5003)
    function, reference = (
        functools.partial(f, labels, **options)
        for f in (softmax_cross_entropy, compute_reference_losses)
    )
    assert_close(
        compute_with_gradients(function, hidden @ table.T, upstream=upstream),
        compute_with_gradients(reference, hidden @ table.T, upstream=upstream, dtype="float64"),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_linear_loss_matches_reference_over_several_chunks(path, options, reduction, monkeypatch):
    monkeypatch.setattr(portable, "MAX_CHUNK_LOGITS", 1)
    labels, *values = create_loss_inputs(403, 37, 1003)
    upstream = values[-1][::-1] if reduction == "none" else np.float32(1024)
    options = {**options, "reduction": reduction}
    assert_close(
        compute_with_gradients(create_linear_loss(labels, **options), *values, upstream=upstream),
        compute_with_gradients(
            create_reference_linear_loss(labels, **options),
            *values,
            upstream=upstream,
            dtype="float64",
        ),
    )


@settings(max_examples=40)
@given(st.integers(1, 600), st.integers(1, 70), st.integers(2, 700))
def test_linear_loss_matches_reference_for_any_shape(token_count, width, vocabulary_size):
    labels, *values, _ = create_loss_inputs(token_count, width, vocabulary_size, spread=1)
    assert_close(
        compute_with_gradients(create_linear_loss(labels), *values),
        compute_with_gradients(create_reference_linear_loss(labels), *values, dtype="float64"),
        tolerance=1e-5,
    )


@pytest.mark.parametrize("shape", [(700, 200, 10_000), (131, 769, 50_257)])
def test_loss_error_is_comparable_to_builtin_float32(shape):
    labels, hidden, table, bias, _ = create_loss_inputs(*shape)
    softmax_functions = [
        functools.partial(f, labels) for f in (softmax_cross_entropy, compute_reference_losses)
    ]
    linear_functions = [
        f(labels, reduction="none") for f in (create_linear_loss, create_reference_linear_loss)
    ]
    for (function, reference), values in (
        (softmax_functions, [hidden @ table.T]),
        (linear_functions, [hidden, table, bias]),
    ):
        exact = compute_with_gradients(reference, *values, dtype="float64")
        for actual, builtin, expected in zip(
            compute_with_gradients(function, *values),
            compute_with_gradients(reference, *values),
            exact,
            strict=True,
        ):
            assert compute_relative_error(actual, expected) < 3 * compute_relative_error(
                builtin, expected
            )


@pytest.mark.parametrize("leading_shape", [(), (6,), (2, 3), (1, 2, 3)])
@pytest.mark.parametrize("label_type", ["int32", "int64", "uint8"])
def test_losses_accept_any_leading_shape_and_label_dtype(path, leading_shape, label_type):
    _, hidden, table, bias, _ = create_loss_inputs(6, 4, 9)
    labels = np.arange(np.prod(leading_shape, dtype=int)).reshape(leading_shape)
    hidden = hidden[: labels.size].reshape(*leading_shape, 4)
    expected = compute_reference_linear_losses(labels, hidden, table, bias).numpy()
    labels = labels.astype(label_type)
    projected = linear_cross_entropy(labels, hidden, table, bias=bias, reduction="none")
    assert_close(
        [projected, softmax_cross_entropy(labels, hidden @ table.T + bias)], [expected] * 2
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_half_precision_accumulates_in_float32(path, dtype, tolerance):
    labels, hidden, table, bias, _ = create_loss_inputs(20, 64, 30_011, spread=1)
    cases = [
        (
            functools.partial(softmax_cross_entropy, labels),
            functools.partial(compute_reference_losses, labels),
            [hidden @ table.T],
        ),
        (
            create_linear_loss(labels, reduction="sum"),
            create_reference_linear_loss(labels, "sum"),
            [hidden, table, bias],
        ),
    ]
    for function, reference, values in cases:
        values = [tf.cast(x, dtype) for x in values]
        loss, *gradients = compute_with_gradients(function, *values)
        expected_loss, *expected_gradients = compute_with_gradients(
            reference, *values, dtype="float64"
        )
        assert_close([loss], [expected_loss])
        assert_close(gradients, expected_gradients, tolerance)


def test_loss_scaling_prevents_float16_gradient_underflow(path):
    labels, *values, _ = create_loss_inputs(8, 8, 50)
    values = [tf.cast(x, "float16") for x in values]
    function = functools.partial(create_linear_loss(labels, reduction="sum"), weights=1e-9)
    reference = functools.partial(create_reference_linear_loss(labels, "sum"), weights=1e-9)
    assert_close(
        compute_with_gradients(function, *values, upstream=1e9),
        compute_with_gradients(reference, *values, upstream=1e9, dtype="float64"),
        tolerance=1e-3,
    )


@pytest.mark.parametrize("variable", [tf.Variable, keras.Variable])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_loss_accepts_variables(path, variable, reduction):
    labels, *values = create_loss_inputs(9, 5, 30)
    variables = [variable(value) for value in values]
    loss = create_linear_loss(labels, reduction=reduction)
    with tf.GradientTape() as tape:
        result = loss(*variables)
    assert_close([result, *tape.gradient(result, variables)], compute_with_gradients(loss, *values))


def test_linear_loss_preserves_float64_precision():
    labels, *values = create_loss_inputs(9, 5, 30)
    results = [
        compute_with_gradients(f(labels), *values, dtype="float64")
        for f in (create_linear_loss, create_reference_linear_loss)
    ]
    assert_close(*results, tolerance=1e-12)


@pytest.mark.parametrize("token_count", [0, 5])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_are_zero_if_all_labels_are_ignored(path, token_count, reduction):
    _, hidden, table, bias, _ = create_loss_inputs(token_count, 4, 9)
    labels = np.full(token_count, -100)
    results = compute_with_gradients(
        create_linear_loss(labels, reduction=reduction), hidden, table, bias
    )
    results += compute_with_gradients(
        functools.partial(softmax_cross_entropy, labels), hidden @ table.T
    )
    assert all((result == 0).all() for result in results)


def test_label_zero_counts_unless_it_is_ignore_class(path):
    logits, labels = np.zeros((2, 4), np.float32), [0, 1]
    np.testing.assert_allclose(softmax_cross_entropy(labels, logits), np.log([4, 4]), rtol=1e-6)
    np.testing.assert_allclose(
        softmax_cross_entropy(labels, logits, ignore_class=0), np.log([1, 4]), rtol=1e-6
    )
    total = linear_cross_entropy(
        labels, logits, np.eye(4, dtype="f"), ignore_class=0, reduction="sum"
    )
    assert float(total) == pytest.approx(np.log(4))


def test_losses_handle_large_logits_and_masked_classes(path):
    labels = np.array([4000, 4999, 4500])
    logits = np.random.default_rng(0).normal(size=(3, 5000)).astype(np.float32) + np.float32(
        [[1e4], [-1e4], [0]]
    )
    mask = np.where(np.arange(5000) < 3000, -np.inf, 0).astype(np.float32)
    loss, gradient = compute_with_gradients(
        functools.partial(compute_reference_losses, labels - 3000),
        logits[:, 3000:],
        dtype="float64",
    )
    gradient = np.pad(gradient, [(0, 0), (3000, 0)])
    assert_close(
        compute_with_gradients(functools.partial(softmax_cross_entropy, labels), logits + mask),
        [loss, gradient],
    )
    results = compute_with_gradients(
        create_linear_loss(labels, reduction="none"), np.eye(3, dtype="f"), logits.T, mask
    )
    assert_close([results[0], results[2]], [loss, gradient.T])


@pytest.mark.parametrize("gradient", ["exact", "sampled"])
def test_linear_loss_propagates_nan_unless_row_is_ignored(path, gradient):
    labels, hidden, table, bias, _ = create_loss_inputs(4, 3, 70)
    loss = create_linear_loss(labels, reduction="none", gradient=gradient)
    hidden[2] = np.nan
    assert all(np.isfinite(x).all() for x in compute_with_gradients(loss, hidden, table, bias))
    hidden[1, 0] = np.nan
    losses, *gradients = compute_with_gradients(loss, hidden, table, bias)
    assert np.isnan(losses).tolist() == [False, True, False, False]
    assert all(np.isnan(x).any() for x in gradients)


@pytest.mark.parametrize("column", [0, 33, 69])
def test_softmax_loss_propagates_single_nan_logit(path, column):
    logits = np.zeros((3, 70), np.float32)
    logits[1:, column] = np.nan
    losses, gradient = compute_with_gradients(
        functools.partial(softmax_cross_entropy, [5, 5, -100]), logits
    )
    assert np.isnan(losses).tolist() == np.isnan(gradient).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("in_graph", [False, True])
def test_backward_pass_is_repeatable_and_preserves_inputs(path, in_graph):
    labels, hidden, table, _, _ = create_loss_inputs(9, 4, 30)
    hidden, logits = tf.constant(hidden), tf.constant(hidden @ table.T)
    original_logits = logits.numpy().copy()

    def compute_losses(hidden, logits):
        return linear_cross_entropy(labels, hidden, table) + softmax_cross_entropy(labels, logits)

    with tf.GradientTape(persistent=True) as tape:
        tape.watch([hidden, logits])
        loss = (tf.function(compute_losses) if in_graph else compute_losses)(hidden, logits)
    first = tape.gradient(loss, [hidden, logits], tf.fill([9], 3.0))
    assert_close(first, [3 * x for x in tape.gradient(loss, [hidden, logits])])
    np.testing.assert_array_equal(logits, original_logits)


def test_exact_gradient_is_deterministic():
    labels, *values = create_loss_inputs(600, 64, 9001)
    first, *others = (compute_with_gradients(create_linear_loss(labels), *values) for _ in range(4))
    assert all(np.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("label", [-1, 9, 2**40])
def test_out_of_range_label_raises_error(path, label):
    rows = np.zeros((2, 9), np.float32)
    for loss in (
        softmax_cross_entropy,
        functools.partial(linear_cross_entropy, table=np.eye(9, dtype="f")),
    ):
        for call in (loss, tf.function(loss)):
            with pytest.raises(
                tf.errors.InvalidArgumentError, match="outside the vocabulary"
            ) as raised:
                call(np.array([0, label]), rows)
            assert str(label) in raised.value.message


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": [0, 1, 2]}, "labels must have shape"),
        ({"labels": [0.0, 1.0]}, "labels must be integer"),
        ({"hidden": np.zeros((2, 3), int)}, "hidden must be floating"),
        ({"hidden": np.zeros((2, 0))}, "not empty"),
        ({"table": np.zeros((3, 5))}, "table must have shape"),
        ({"table": np.zeros((0, 3))}, "vocabulary is empty"),
        ({"bias": np.zeros(4)}, "bias must have shape"),
        ({"weights": np.zeros(3)}, "do not broadcast"),
        ({"reduction": "average"}, "reduction must be one of"),
        ({"gradient": "fast"}, "gradient must be one of"),
        ({"label_smoothing": 1.5}, "label_smoothing"),
        ({"z_loss": -1}, "z_loss"),
    ],
)
def test_invalid_argument_error_names_argument(overrides, message):
    arguments = {"labels": [0, 1], "hidden": np.zeros((2, 3), "f"), "table": np.zeros((5, 3), "f")}
    with pytest.raises((ValueError, TypeError), match=message):
        linear_cross_entropy(**{**arguments, **overrides})


@pytest.mark.slow
def test_losses_are_correct_beyond_int32_offsets():
    token_count, vocabulary_size = 8200, 262_147
    row = tf.cast(tf.random.normal([1, vocabulary_size]), "bfloat16")
    logits, labels = tf.tile(row, [token_count, 1]), np.arange(token_count)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = softmax_cross_entropy(labels, logits)
    last_row = (
        losses[-1:].numpy(),
        tf.cast(tf.gather(tape.gradient(losses, logits), [token_count - 1]), "float32").numpy(),
    )
    assert_close(
        last_row,
        compute_with_gradients(
            functools.partial(compute_reference_losses, labels[-1:]), row, dtype="float64"
        ),
        2**-8,
    )

    labels, *values, _ = create_loss_inputs(token_count, 4, vocabulary_size)
    losses, hidden_gradient, *_ = compute_with_gradients(
        create_linear_loss(labels, reduction="none"), *values
    )
    expected = compute_with_gradients(
        create_reference_linear_loss(labels[-2:], "none"),
        values[0][-2:],
        *values[1:],
        dtype="float64",
    )
    assert_close([losses[-2:], hidden_gradient[-2:]], expected[:2], 1e-5)


@pytest.mark.parametrize("in_graph", [False, True])
def test_softmax_loss_reuses_forward_pass_for_different_weights(in_graph):
    labels, hidden, table, _, weights = create_loss_inputs(9, 4, 50)
    logits = tf.constant(hidden @ table.T)

    def compute_gradients(loss_function):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(logits)
            losses = loss_function(labels, logits)
            totals = [tf.reduce_mean(losses), tf.reduce_sum(losses * weights)]
        return [tape.gradient(total, logits) for total in totals * 2]

    function = tf.function(compute_gradients) if in_graph else compute_gradients
    assert_close(function(softmax_cross_entropy), compute_gradients(compute_reference_losses))
