"""ELMo's learned weighted sum of layers."""

from collections.abc import Sequence

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class ScalarMix(keras.layers.Layer):
    """Maps a list of tensors of equal shape to `scale * sum(softmax(shares) * tensors)`.

    The initial output is their mean. Peters et al. (2018), equation 1.

    >>> ScalarMix()([ops.ones((1, 2)), ops.zeros((1, 2))]).numpy().tolist()
    [[0.5, 0.5]]
    """

    def build(self, layers_shape: Sequence[Sequence[int | None]]) -> None:
        self.shares = self.add_weight((len(layers_shape),), "zeros", name="shares")
        self.scale = self.add_weight((), "ones", name="scale")

    def call(self, layers: Sequence[Tensor]) -> Tensor:
        factors = self.scale * ops.softmax(self.shares)
        return sum(factors[index] * layer for index, layer in enumerate(layers))

    def compute_mask(self, layers: Sequence[Tensor], previous_mask: Tensor | None) -> Tensor | None:
        return previous_mask[0] if previous_mask else None
