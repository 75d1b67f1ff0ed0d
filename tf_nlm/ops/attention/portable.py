"""Scaled dot-product attention in built-in ops."""

from typing import Any

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor, reshape_with_inferred_dim

MASKED_SCORE = -3e4
"""Added to the score of a masked key. It is representable in float16."""


def create_attention_bias(attention_mask: Tensor, dtype: Any) -> Tensor:
    """Returns an additive bias: 0 where `attention_mask` is true, else `MASKED_SCORE`."""
    return (1 - ops.cast(attention_mask, dtype)) * MASKED_SCORE


def compute_attention_weights(scores: Tensor) -> Tensor:
    """Returns the softmax of `scores`, without the warning that Keras gives for a single key."""
    return ops.ones_like(scores) if scores.shape[-1] == 1 else ops.softmax(scores)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_bias: Tensor,
    num_heads: int,
    is_causal: bool,
    dropout: keras.layers.Dropout | None,
) -> Tensor:
    bias = key_bias[:, None, None, :]
    if is_causal and queries.shape[1] != 1:
        query_length, key_length = ops.shape(queries)[1], ops.shape(keys)[2]
        query_positions = ops.arange(query_length)[:, None] + (key_length - query_length)
        is_future = ops.arange(key_length) > query_positions
        bias = ops.minimum(bias, ops.cast(is_future, queries.dtype) * MASKED_SCORE)
    head_dim = queries.shape[-1] // num_heads
    return attend_heads(
        split_heads(queries * head_dim**-0.5, num_heads), keys, values, bias, dropout
    )


def attend_heads(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor,
    dropout: keras.layers.Dropout | None,
) -> Tensor:
    """Maps split heads, whose `queries` are already scaled, to `[batch, query_length, width]`."""
    scores = ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2))) + bias
    weights = compute_attention_weights(scores)
    outputs = ops.matmul(weights if dropout is None else dropout(weights, training=True), values)
    batch_size, num_heads, query_length, head_dim = ops.shape(queries)
    outputs = outputs if queries.shape[2] == 1 else ops.transpose(outputs, (0, 2, 1, 3))
    return reshape_with_inferred_dim(outputs, (batch_size, query_length, num_heads * head_dim))


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """Maps `[batch, length, width]` to `[batch, num_heads, length, width / num_heads]`."""
    head_dim = x.shape[-1] // num_heads
    if x.shape[1] == 1:
        return ops.reshape(x, (-1, num_heads, 1, head_dim))
    x = reshape_with_inferred_dim(x, (*ops.shape(x)[:2], num_heads, head_dim))
    return ops.transpose(x, (0, 2, 1, 3))
