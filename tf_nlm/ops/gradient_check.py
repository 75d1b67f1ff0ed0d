"""Compares automatic gradients with central finite differences."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

DEFAULT_STEPS = {"float64": 1e-6, "float32": 1e-2}
"""Near the cube root of each dtype's epsilon, where rounding and truncation errors are equal."""


def gradient_errors(
    function: Callable[..., Any], *inputs: Any, step: float | None = None, most_entries: int = 20
) -> dict[str, float]:
    """Compares the automatic gradients of `function` with central finite differences.

    The numeric gradient is `(f(x + step) - f(x - step)) / (2 * step)`. A correct gradient has an
    error of about 1e-3 in float32 and 1e-8 in float64, unless a non-differentiable point, as of a
    ReLU, lies within one step. The weights are restored afterwards.

    Args:
        function: A layer, a model, a loss or any deterministic function of tensors.
            Its outputs are summed with fixed random factors, so that no two errors cancel.
        inputs: The arguments of `function`. Pass labels as integers, or they are checked too.
        step: The finite-difference step. The default depends on each tensor's dtype.
        most_entries: The maximum number of randomly sampled entries to check per tensor.

    Returns:
        For each floating-point input and trainable weight, the norm of the difference between
        the two gradients, relative to the larger of their norms.

    Raises:
        ValueError: If there is no gradient to check, or a tensor is not float32 or float64.

    >>> errors = gradient_errors(keras.layers.Dense(3, "tanh", name="dense"), np.ones((2, 4), "f"))
    >>> list(errors), max(errors.values()) < 1e-3
    (['input 0', 'dense/kernel', 'dense/bias'], True)
    """
    import tensorflow as tf

    structure = [_convert_numbers_to_array(x) for x in inputs]
    flat_inputs = [tf.convert_to_tensor(x) for x in tf.nest.flatten(structure)]
    flat_inputs = [tf.Variable(x) if x.dtype.is_floating else x for x in flat_inputs]

    def compute_total() -> Any:
        arguments = tf.nest.pack_sequence_as(structure, list(map(tf.identity, flat_inputs)))
        outputs = [x for x in tf.nest.flatten(function(*arguments)) if x is not None]
        generator = np.random.default_rng(0)
        return sum(
            tf.reduce_sum(tf.cast(x, tf.float64) * generator.normal(size=tuple(x.shape)))
            for x in outputs
            if x.dtype.is_floating
        )

    with tf.GradientTape() as tape:
        total = compute_total()
    variables = {f"input {i}": x for i, x in enumerate(flat_inputs) if isinstance(x, tf.Variable)}
    for weight in getattr(function, "trainable_weights", []):
        duplicate_count = sum(name.startswith(weight.path) for name in variables)
        variables[weight.path + "'" * duplicate_count] = weight.value
    if not variables or not tf.is_tensor(total):
        raise ValueError(
            "there is no gradient to check: it needs a floating-point input and output"
        )
    gradients = tape.gradient(total, variables, unconnected_gradients="zero")
    errors = {}
    for name, variable in variables.items():
        if (dtype := variable.dtype.name) not in DEFAULT_STEPS:
            raise ValueError(
                f"{name} must be float32 or float64 for finite differences, not {dtype}"
            )
        size = int(np.prod(variable.shape))
        indices = np.random.default_rng(0).choice(size, min(size, most_entries), replace=False)
        step_size = step or DEFAULT_STEPS[dtype]
        numeric = np.array(
            [_compute_finite_difference(compute_total, variable, i, step_size) for i in indices]
        )
        automatic = np.ravel(tf.convert_to_tensor(gradients[name]))[indices]
        # Below this norm, the finite differences are only rounding error.
        noise_floor = 1e3 * np.finfo(dtype).eps / step_size
        scale = max(np.linalg.norm(numeric), np.linalg.norm(automatic), noise_floor)
        errors[name] = float(np.linalg.norm(numeric - automatic) / scale)
    return errors


def _convert_numbers_to_array(value: Any) -> Any:
    """Converts a list of numbers to one array, and leaves a structure of tensors unchanged."""
    has_only_numbers = all(isinstance(x, int | float) for x in keras.tree.flatten(value))
    if not has_only_numbers or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(keras.config.floatx()) if array.dtype.kind == "f" else array


def _compute_finite_difference(
    compute_total: Callable[[], Any], variable: Any, index: int, step: float
) -> float:
    original = np.array(variable.numpy())
    samples = []
    try:
        for sign in (1, -1):
            perturbed = original.copy()
            perturbed.flat[index] += sign * step
            variable.assign(perturbed)
            samples.append((float(compute_total()), float(perturbed.flat[index])))
    finally:
        variable.assign(original)
    (y_plus, x_plus), (y_minus, x_minus) = samples
    return (y_plus - y_minus) / (x_plus - x_minus)
