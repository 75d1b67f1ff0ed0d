"""Causal sliding-window attention with relative positions."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.layers.attention import Attention
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.positions import compute_sinusoids
from tf_nlm.layers.sliding_state import update_sliding_state
from tf_nlm.ops.attention.portable import MASKED_SCORE, attend_heads, split_heads
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class RelativeAttention(Attention):
    """Attends from each position to itself and to the `context` positions before it.

    A score is the query's dot product with the key plus its dot product with the encoding of their
    distance (Dai et al. 2019). Positions are relative, so text of any length can be processed in
    chunks: `cache [batch, context, 2 * width]` holds the last keys and values, initially zeros.
    `attention_mask [batch, time]` is false on padding, which is excluded from the cache.

    Args:
        context: The number of previous positions that each query attends to.
        width, num_heads, dropout: See `Attention`.
    """

    def __init__(
        self, width: int, num_heads: int, context: int, dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(width, num_heads, dropout, causal=True, key_and_value_bias=False, **kwargs)
        self.context = context
        self.distance = Linear(width, use_bias=False, dtype=self.dtype_policy)

    def build(self, x_shape: Sequence[int | None]) -> None:
        super().build(x_shape)
        self.distance.build((None, self.width))

    def create_cache(self, batch_size: Tensor) -> Tensor:
        return ops.zeros((batch_size, self.context, 2 * self.width), self.compute_dtype)

    def call(
        self,
        x: Tensor,
        cache: Tensor = None,
        attention_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Tensor]:
        queries = self.query(x) * self.head_dim**-0.5
        batch, time, _ = ops.shape(x)
        cache = self.create_cache(batch) if cache is None else cache
        key_value, cache = update_sliding_state(cache, self.key_and_value(x), attention_mask)
        if isinstance(time, int) and time <= 2 * self.context:
            return self.merge(self._attend_by_distance(queries, key_value, training)), cache

        # Long inputs are split into blocks, each with its preceding keys, to avoid quadratic cost.
        block_size = ops.clip(time, 1, self.context) if ops.is_tensor(time) else self.context
        block_count = (time + block_size - 1) // block_size

        def split_into_blocks(values: Tensor, length: Tensor) -> Tensor:
            indices = ops.arange(block_count)[:, None] * block_size + ops.arange(length)
            indices = ops.minimum(indices, ops.shape(values)[1] - 1)
            shape = (batch * block_count, length, values.shape[-1])
            return ops.reshape(ops.take(values, indices, axis=1), shape)

        output = self._attend_by_distance(
            split_into_blocks(queries, block_size),
            split_into_blocks(key_value, self.context + block_size),
            training,
        )
        output = ops.reshape(output, (batch, block_count * block_size, self.width))[:, :time]
        return self.merge(output), cache

    def _attend_by_distance(self, queries: Tensor, key_value: Tensor, training: bool) -> Tensor:
        """Attends from `[batch, time, width]` to `key_value [batch, context + time, 2 * width]`."""
        batch, time, _ = ops.shape(queries)
        key_length = self.context + time
        queries, keys, values = map(
            functools.partial(split_heads, num_heads=self.num_heads),
            (queries, *ops.split(key_value, 2, axis=-1)),
        )
        distances = compute_sinusoids(np.arange(self.context, -1, -1), self.width)
        distances = split_heads(self.distance(distances[None]), self.num_heads)[0]
        position_scores = ops.einsum("bhtd,hcd->bhtc", queries, distances)
        # Relative shift: reshaping rows of `key_length + 1` to `key_length` shifts row i right by
        # i. That aligns the scores with the keys, and the padding masks keys outside the window.
        query_shape = (batch, self.num_heads, time)
        padded_scores = ops.concatenate(
            [position_scores, ops.full((*query_shape, time), MASKED_SCORE, keys.dtype)], -1
        )
        flat_scores = ops.reshape(padded_scores, (*query_shape[:2], time * (key_length + 1)))
        bias = ops.reshape(flat_scores[:, :, : time * key_length], (*query_shape, key_length))
        return attend_heads(queries, keys, values, bias, self.dropout if training else None)
