"""The sampled gradient of `linear_cross_entropy`."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import (
    assert_close,
    compute_relative_error,
    compute_with_gradients,
    create_loss_inputs,
)
from tf_nlm.ops import linear_cross_entropy


def compute_results(inputs, **options):
    labels, *values, weights = inputs

    def compute_loss(hidden, table, bias):
        return linear_cross_entropy(labels, hidden, table, bias=bias, weights=weights, **options)

    return compute_with_gradients(compute_loss, *values)


@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.2, "z_loss": 0.05, "reduction": "none"}]
)
def test_sampled_gradient_mean_converges_to_exact_gradient(options):
    run = functools.partial(
        compute_results, create_loss_inputs(21, 13, 1501, spread=1.5), **options
    )
    exact = run()
    sampled_results = [run(gradient="sampled", seed=seed) for seed in range(400)]
    assert all(np.array_equal(result[0], exact[0]) for result in sampled_results)
    for index in (1, 2, 3):
        samples = np.stack([result[index] for result in sampled_results])
        single_sample_error = np.mean(
            [compute_relative_error(sample, exact[index]) for sample in samples]
        )
        assert 0.01 < single_sample_error < 0.2
        # An unbiased error falls with the square root of the sample count: by a factor of 20.
        assert compute_relative_error(samples.mean(0), exact[index]) < single_sample_error / 12


def test_sampling_keeps_large_entries_and_rounds_small_ones_to_threshold():
    labels, hidden, table, bias, _ = create_loss_inputs(1, 8, 20_000)
    softmax = tf.nn.softmax(hidden[0] @ table.T + bias).numpy()
    row = compute_results((labels, hidden, table, bias, None), gradient="sampled", seed=1)[3]
    row[labels[0]] += 1
    is_large = softmax >= 2**-7
    assert is_large.sum() > 3
    assert_close([row[is_large]], [softmax[is_large]], 1e-5)
    assert set(np.round(row[~is_large] * 128, 4)) == {0, 1}
    assert np.count_nonzero(row > 1e-6) <= 129


def test_integer_seed_repeats_and_seed_generator_advances():
    sample = functools.partial(
        compute_results, create_loss_inputs(300, 16, 3000), gradient="sampled"
    )
    np.testing.assert_array_equal(sample(seed=5)[2], sample(seed=5)[2])
    assert not np.array_equal(sample(seed=5)[2], sample(seed=6)[2])
    generator = keras.random.SeedGenerator(5)
    first, second = sample(seed=generator)[2], sample(seed=generator)[2]
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(first, sample(seed=keras.random.SeedGenerator(5))[2])


def test_unseeded_graph_resamples_on_each_call():
    labels, hidden, table, _, _ = create_loss_inputs(20, 8, 2000)

    @tf.function
    def compute_gradient(hidden):
        return tf.gradients(
            linear_cross_entropy(labels, hidden, table, gradient="sampled"), hidden
        )[0]

    assert not np.array_equal(compute_gradient(hidden), compute_gradient(hidden))
