"""Sets and gets a tensor's Keras mask, which only a layer can do on every backend."""

from typing import Any

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor


def attach_keras_mask(values: Tensor, mask: Tensor) -> Tensor:
    return _MaskSetter(autocast=False, name="with_mask")([values, mask])


def get_keras_mask(values: Tensor) -> Tensor | None:
    return _MaskGetter(autocast=False, name="mask_of")(values)


class _MaskSetter(keras.layers.Layer):
    def call(self, pair: list[Tensor]) -> Tensor:
        return ops.copy(pair[0])

    def compute_mask(self, pair: list[Tensor], previous_mask: Any) -> Tensor:
        return pair[1]


class _MaskGetter(keras.layers.Layer):
    def call(self, values: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, values: Tensor, previous_mask: Any) -> None:
        return None
