"""Dropout for sequences."""

from typing import Any

import keras


@keras.saving.register_keras_serializable("tf_nlm")
class LockedDropout(keras.layers.Dropout):
    """Drops the same features of `[batch, time, width]` at every time step of a sequence.

    Gal and Ghahramani (2016), "A Theoretically Grounded Application of Dropout in Recurrent Neural
    Networks".

    Args:
        rate: The probability that a feature is dropped.
    """

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(rate, **{**kwargs, "noise_shape": (None, 1, None)})


def create_sequence_dropout(rate: float, locked: bool, dtype: Any) -> keras.layers.Dropout:
    return (LockedDropout if locked else keras.layers.Dropout)(rate, dtype=dtype)
