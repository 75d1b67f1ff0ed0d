"""Scaled dot-product attention. Float32 on a CPU runs the native kernel."""

import keras

from tf_nlm.ops import dispatch
from tf_nlm.ops.attention import portable
from tf_nlm.ops.tensors import Tensor


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_bias: Tensor,
    num_heads: int,
    is_causal: bool = False,
    dropout: keras.layers.Dropout | None = None,
) -> Tensor:
    """Computes `softmax(queries @ keys.T / sqrt(head_dim) + key_bias) @ values` for each head.

    Args:
        queries: `[batch, query_length, num_heads * head_dim]`.
        keys, values: `[batch, num_heads, key_length, head_dim]`.
        key_bias: `[batch, key_length]`, added to the scores.
        num_heads: The number of heads.
        is_causal: Whether a query is masked from later keys. The queries are the last positions.
        dropout: The layer whose rate and seed apply to the attention weights, if training.

    Returns:
        A tensor with the shape of `queries`.
    """
    if not dispatch.can_use_cpu_kernel(queries):
        return portable.attention(queries, keys, values, key_bias, num_heads, is_causal, dropout)
    from tf_nlm.ops.attention import native

    rate, seed = 0.0, 0
    if dropout is not None and dropout.rate:
        rate = dropout.rate
        seed = keras.random.randint((), 0, 2**31 - 1, seed=dropout.seed_generator)
    return native.attention(queries, keys, values, key_bias, is_causal, rate, seed)
