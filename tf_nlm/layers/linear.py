"""The dense layer of the Transformer networks."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.layers.skip_initialization import get_initializer
from tf_nlm.ops.dense import dense
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class Linear(keras.layers.Layer):
    """Computes `activation(x @ kernel + bias)` in one matmul over all leading axes of `x`.

    Args:
        units: The size of the output.
        activation: `"linear"`, `"relu"`, `"tanh"`, `"gelu"` or `"gelu_tanh"` (GPT-2's
            approximation).
        use_bias: Whether the layer has a bias.
    """

    def __init__(
        self, units: int, activation: str = "linear", use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.activation = activation
        self.use_bias = use_bias
        self.supports_masking = True

    def build(self, x_shape: Sequence[int | None]) -> None:
        initializer = get_initializer(keras.initializers.GlorotUniform())
        self.kernel = self.add_weight((x_shape[-1], self.units), initializer, name="kernel")
        self.bias = self.add_weight((self.units,), "zeros", name="bias") if self.use_bias else None

    def call(self, x: Tensor) -> Tensor:
        return dense(x, ops.convert_to_tensor(self.kernel), self.bias, self.activation)
