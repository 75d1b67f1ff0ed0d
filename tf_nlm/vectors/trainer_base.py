"""Argument validation and embedding matrices that the word2vec and GloVe trainers share."""

import numbers
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from tf_nlm.common.types import Floats

Item = TypeVar("Item")

NO_PAIRS_MESSAGE = "no line has two in-vocabulary words, so there is nothing to learn from"
LIMITS = {
    "width": (1, 4096),
    "epochs": (1, 100_000),
    "window": (1, 64),
    "negatives": (1, 127),
    "min_count": (1, 2**62),
    "vocabulary_size": (2, 2**28),
    "threads": (0, 4096),
    "seed": (0, 2**31 - 1),
}


def check_limits(**options: int) -> None:
    for name, value in options.items():
        minimum, maximum = LIMITS[name]
        if not isinstance(value, numbers.Integral) or not minimum <= value <= maximum:
            raise ValueError(
                f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}"
            )


def check_positive_finite(**options: float) -> None:
    for name, value in options.items():
        if not isinstance(value, numbers.Real) or not 0 < value < np.inf:
            raise ValueError(f"{name} must be a finite number above 0, not {value!r}")


def use_cpu_device() -> Any:
    """Returns a context manager that places variables and ops on the CPU."""
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"word vectors train on TensorFlow, not on {keras.backend.backend()}")
    return keras.device("cpu:0")


def create_random_table(row_count: int, width: int, rng: np.random.Generator) -> Any:
    """Returns a variable of small random values, zero-padded to the width that the kernels need."""
    import tensorflow as tf

    from tf_nlm.ops.word_vectors import get_padded_width

    values = np.zeros((row_count, get_padded_width(width)), np.float32)
    values[:, :width] = (2 * rng.random((row_count, width), np.float32) - 1) / width
    return tf.Variable(values)


def get_trained_vectors(table: Any, width: int) -> Floats:
    values: Floats = table.numpy()[:, :width]
    check_finite(values)
    return values


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise ValueError("training diverged; lower learning_rate")


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """Computes the next item on a background thread while the caller processes the current one."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item
