"""Keras losses: the cross-entropy on the fused op, and the classic ones by name."""

import keras  # noqa: F401  (first: see tf_nlm._register_with_keras)

from tf_nlm.losses.cross_entropy import SparseCategoricalCrossentropy
from tf_nlm.losses.margin_losses import exponential, logistic, zero_one
from tf_nlm.losses.registry import LOSSES, get_loss

__all__ = [
    "LOSSES",
    "SparseCategoricalCrossentropy",
    "exponential",
    "get_loss",
    "logistic",
    "zero_one",
]
