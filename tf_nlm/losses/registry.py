"""Losses by their textbook names. Keras resolves only its built-in names."""

from typing import Any

import keras

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.losses.cross_entropy import SparseCategoricalCrossentropy
from tf_nlm.losses.margin_losses import exponential, logistic, zero_one

LOSSES: dict[str, Any] = {
    "zero_one": zero_one,
    "hinge": keras.losses.hinge,
    "absolute": keras.losses.mean_absolute_error,
    "logistic": logistic,
    "squared": keras.losses.mean_squared_error,
    "exponential": exponential,
    "cross_entropy": SparseCategoricalCrossentropy(from_logits=True),
}


def get_loss(name: str) -> Any:
    """Looks up a loss for any model's `compile`.

    Args:
        name: A key of `LOSSES`, or the name of a Keras loss.

    Returns:
        The loss function or object.

    Raises:
        ValueError: If `name` is unknown.

    >>> float(get_loss("exponential")([[1]], [[0.0]])[0])
    1.0
    """
    try:
        return LOSSES.get(name) or keras.losses.get(name)
    except ValueError:
        raise create_unknown_name_error("loss", name, LOSSES) from None
