"""Word vectors computed from characters."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.validation import check_choice
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.linear import Linear
from tf_nlm.ops.attention.portable import MASKED_SCORE
from tf_nlm.ops.tensors import Tensor
from tf_nlm.text.spelling_tokenizer import CHARACTER_VOCABULARY_SIZE


@keras.saving.register_keras_serializable("tf_nlm")
class Highway(keras.layers.Layer):
    """Srivastava et al. (2015): a gate interpolates between the input and a transform of it."""

    def build(self, x_shape: Sequence[int | None]) -> None:
        width, policy = x_shape[-1] or 0, self.dtype_policy
        self.gate, self.transform = Linear(width, dtype=policy), Linear(width, "relu", dtype=policy)
        self.gate.build(x_shape)
        self.transform.build(x_shape)
        assert self.gate.bias is not None
        self.gate.bias.assign(ops.full((width,), -2.0))  # Starts near the identity.

    def call(self, x: Tensor) -> Tensor:
        return x + ops.sigmoid(self.gate(x)) * (self.transform(x) - x)


@keras.saving.register_keras_serializable("tf_nlm")
class CharacterCNN(keras.layers.Layer):
    """Kim et al. (2016): maps character ids `[..., characters]` to `[..., sum(filters)]`.

    Args:
        character_width: The size of a character embedding.
        filters: The number of filters of each kernel size, starting at size 1.
        num_highways: The number of `Highway` layers after max pooling.
        activation: `"relu"` or `"tanh"`, applied after max pooling.

    Raises:
        ValueError: If `activation` is unknown, or `filters` has a negative entry or is all 0.
    """

    def __init__(
        self,
        character_width: int,
        filters: Sequence[int],
        num_highways: int = 0,
        activation: str = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("activation", activation, ("relu", "tanh"))
        if not any(filters) or min(filters) < 0:
            raise ValueError(f"`filters` must be non-negative and not all 0. Received: {filters}")
        policy = self.dtype_policy
        self.activation = keras.activations.get(activation)
        self.embedding = TokenEmbedding(CHARACTER_VOCABULARY_SIZE, character_width, dtype=policy)
        self.embedding.embeddings.assign(self.embedding.embeddings * 10)  # Unit scale, for filters.
        self.convolutions = [
            keras.layers.Conv1D(
                filter_count, kernel_size, data_format="channels_last", dtype=policy
            )
            for kernel_size, filter_count in enumerate(filters, start=1)
            if filter_count
        ]
        for convolution in self.convolutions:
            convolution.build((None, None, character_width))
        self.spans = np.repeat(np.arange(len(filters), dtype=np.int32) + 1, filters)
        self.highways = [Highway(dtype=policy) for _ in range(num_highways)]

    def call(self, spellings: Tensor) -> Tensor:
        *batch_shape, length = ops.shape(spellings)
        x = self.embedding(ops.reshape(spellings, (-1, length)))  # [words, length, width]
        # One convolution for all filters, with shorter kernels zero-padded. TensorFlow would sum
        # the gradients of several convolutions in a nondeterministic order.
        max_kernel_size = int(self.spans.max())
        kernels = [
            ops.pad(layer.kernel, [[0, max_kernel_size - layer.kernel_size[0]], [0, 0], [0, 0]])
            for layer in self.convolutions
        ]
        x = ops.pad(x, [[0, 0], [0, max_kernel_size - 1], [0, 0]])
        x = ops.conv(
            x, ops.cast(ops.concatenate(kernels, -1), x.dtype), data_format="channels_last"
        )
        is_out_of_bounds = ops.arange(length)[:, None] + self.spans > length
        x = ops.max(x + ops.cast(is_out_of_bounds, x.dtype) * MASKED_SCORE, axis=1)
        bias = ops.concatenate([layer.bias for layer in self.convolutions])
        x = self.activation(x + ops.cast(bias, x.dtype))
        for highway in self.highways:
            x = highway(x)
        return ops.reshape(x, (*batch_shape, x.shape[-1]))
