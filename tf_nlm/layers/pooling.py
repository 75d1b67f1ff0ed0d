"""Reduces the hidden states of a text to one vector."""

import keras
import numpy as np
from keras import ops

from tf_nlm.common.validation import check_choice
from tf_nlm.ops.tensors import Tensor, gather_positions

POOLINGS = ("mean", "max", "first", "last")


def check_pooling(pooling: str, pooler: keras.layers.Layer | None) -> None:
    check_choice("pooling", pooling, POOLINGS if pooler is None else (*POOLINGS, "pooler"))


def pool_hidden_states(
    hidden: Tensor, padding_mask: Tensor, pooling: str, pooler: keras.layers.Layer | None
) -> Tensor:
    """Maps `[batch, time, width]` to `[batch, width]`. `pooler` is applied to the first token."""
    check_pooling(pooling, pooler)
    token_counts = ops.sum(ops.cast(padding_mask, "int32"), axis=1, keepdims=True)
    if pooling == "mean":
        total = ops.sum(ops.where(padding_mask[..., None], hidden, 0), axis=1)
        return total / ops.cast(token_counts, hidden.dtype)
    if pooling == "max":
        return ops.max(ops.where(padding_mask[..., None], hidden, -np.inf), axis=1)
    if pooling == "last":
        return gather_positions(hidden, token_counts - 1)[:, 0]
    return hidden[:, 0] if pooling == "first" or pooler is None else pooler(hidden[:, 0])
