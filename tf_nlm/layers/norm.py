"""Layer normalization."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_nlm.ops.dense import layer_norm
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class LayerNorm(keras.layers.Layer):
    """Ba et al. (2016), over the last axis: a fused equivalent of Keras's `LayerNormalization`.

    Args:
        epsilon: Added to the variance.
    """

    def __init__(self, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon
        self.supports_masking = True

    def build(self, x_shape: Sequence[int | None]) -> None:
        self.gamma = self.add_weight(x_shape[-1:], "ones", name="gamma", autocast=False)
        self.beta = self.add_weight(x_shape[-1:], "zeros", name="beta", autocast=False)

    def call(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.gamma, self.beta, self.epsilon)
