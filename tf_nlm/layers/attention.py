"""Multi-head attention."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.layers.linear import Linear
from tf_nlm.ops.attention import attention
from tf_nlm.ops.attention.portable import create_attention_bias, split_heads
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class Attention(keras.layers.Layer):
    """The scaled dot-product self-attention of Vaswani et al. (2017), with a key-value cache.

    The call takes `x [batch, time, width]`, `cache` and `attention_mask`, and returns the output
    and the updated cache. The cache holds the keys and the values of all previous positions, each
    `[batch, heads, positions, head_dim]`, and may be `None` in the first call.
    `attention_mask [batch, positions]` covers the cached positions followed by those of `x`, and is
    false on keys that no query may attend to.

    Args:
        width: The size of the input and the output.
        num_heads: The number of attention heads.
        dropout: The dropout rate of the attention weights.
        causal: Whether keys after a query's position are masked.
        key_and_value_bias: Whether the key and value projection has a bias.

    Raises:
        ValueError: If `width` is not a multiple of `num_heads`.
    """

    def __init__(
        self,
        width: int,
        num_heads: int,
        dropout: float = 0.0,
        causal: bool = False,
        key_and_value_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if width % num_heads:
            raise ValueError(
                "`width` must be a multiple of `num_heads`. "
                f"Received: width={width}, num_heads={num_heads}"
            )
        self.width = width
        self.causal = causal
        self.num_heads = num_heads
        self.head_dim = width // num_heads
        policy = self.dtype_policy
        self.query = Linear(width, dtype=policy)
        self.key_and_value = Linear(2 * width, use_bias=key_and_value_bias, dtype=policy)
        self.merge = Linear(width, dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)

    def build(self, x_shape: Sequence[int | None]) -> None:
        for layer in (self.query, self.key_and_value, self.merge):
            layer.build((None, self.width))

    def create_cache(self, batch_size: Tensor) -> Any:
        """Returns an empty cache for `batch_size` sequences."""
        return [ops.zeros((batch_size, self.num_heads, 0, self.head_dim), self.compute_dtype)] * 2

    def call(
        self,
        x: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Any]:
        key_value = self.project_key_value(x)
        if cache is not None and cache[0].shape[2] != 0:
            key_value = [
                ops.concatenate(pair, axis=2) for pair in zip(cache, key_value, strict=True)
            ]
        keys, values = key_value
        output = self.attend_and_project(self.query(x), keys, values, attention_mask, training)
        return output, key_value

    def project_key_value(self, x: Tensor) -> list[Tensor]:
        """Returns the keys and the values of `x`, each `[batch, heads, time, head_dim]`."""
        return [
            split_heads(projected, self.num_heads)
            for projected in ops.split(self.key_and_value(x), 2, axis=-1)
        ]

    def attend_and_project(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None,
        training: bool,
    ) -> Tensor:
        """Returns the output for projected `queries` and all `keys` and `values`."""
        key_mask = ops.ones_like(keys[:, 0, :, 0]) if attention_mask is None else attention_mask
        bias = create_attention_bias(key_mask, queries.dtype)
        dropout = self.dropout if training else None
        return self.merge(
            attention(queries, keys, values, bias, self.num_heads, self.causal, dropout)
        )
