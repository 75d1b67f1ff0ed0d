"""Activation lookup by name. Keras lacks the Gaussian and resolves only its own names."""

from collections.abc import Callable

import keras
from keras import ops

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
def gaussian(x: Tensor) -> Tensor:
    """Returns `exp(-x ** 2)`, a radial activation that peaks at 0 and decays on both sides."""
    return ops.exp(-ops.square(x))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: keras.activations.get(name)
        for name in ("softplus", "sigmoid", "tanh", "hard_tanh", "relu")
    },
    "gaussian": gaussian,
    "identity": keras.activations.linear,
}


def get_activation(name: str) -> Callable[[Tensor], Tensor]:
    """Returns an activation function that any Keras layer accepts.

    Args:
        name: A key of `ACTIVATIONS`, or the name of any other Keras activation.

    Raises:
        ValueError: If `name` is unknown.

    >>> float(keras.layers.Activation(get_activation("gaussian"))(ops.zeros((1,)))[0])
    1.0
    """
    try:
        return ACTIVATIONS.get(name) or keras.activations.get(name)
    except ValueError:
        raise create_unknown_name_error("activation", name, ACTIVATIONS) from None
