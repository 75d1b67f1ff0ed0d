"""Attention from a decoder to the encoder outputs.

The decoder may have several consecutive rows per source, as in beam search. These rows share the
source's keys and values, which are never copied.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_choice
from tf_nlm.layers.attention import Attention
from tf_nlm.layers.linear import Linear
from tf_nlm.ops.attention.portable import (
    compute_attention_weights,
    create_attention_bias,
    split_heads,
)
from tf_nlm.ops.tensors import Tensor, reshape_with_inferred_dim

SCORES = ("additive", "dot", "none")


@keras.saving.register_keras_serializable("tf_nlm")
class SourceAttention(keras.layers.Layer):
    """Single-head cross-attention for a recurrent decoder.

    The call takes `x [rows, time, width]`, the `source` from `project_key_value` and
    `attention_mask [sources, source_length]`. It returns the context vectors and the attention
    weights `[rows, time, source_length]`.

    Args:
        score: `"additive"` is `v . tanh(query + key)` (Bahdanau et al. 2015), and `"dot"` is the
            scaled dot product (Luong et al. 2015). `"none"` weights all positions equally, so the
            decoder receives one fixed context vector (Cho et al. 2014).
        key_width: The size of the queries and the keys.

    Raises:
        ValueError: If `score` is unknown.
    """

    def __init__(self, score: str = "additive", key_width: int = 128, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice("attention", score, SCORES)
        self.score = score
        if score != "none":
            self.query = Linear(key_width, dtype=self.dtype_policy)
            self.key = Linear(key_width, use_bias=False, dtype=self.dtype_policy)
        if score == "additive":
            initializer = keras.initializers.RandomNormal(stddev=key_width**-0.5)
            self.direction = self.add_weight((key_width,), initializer, name="direction")

    def build(self, x_shape: Sequence[int | None]) -> None:
        """Does nothing: the sublayers are built on their first call."""

    def project_key_value(self, source: Tensor) -> list[Tensor]:
        """Returns the keys and the values of `source`. Reuse them across calls."""
        return [source if self.score == "none" else self.key(source), source]

    def call(
        self, x: Tensor, source: Sequence[Tensor], attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = source
        queries = _group_by_source(x, attention_mask)  # [sources, queries, width]
        if self.score == "additive":
            activations = ops.tanh(self.query(queries)[:, :, None] + keys[:, None])
            scores = ops.sum(activations * self.direction, axis=-1)
        elif self.score == "dot":
            scores = ops.matmul(self.query(queries), ops.transpose(keys, (0, 2, 1)))
            scores *= keys.shape[-1] ** -0.5
        else:
            scores = ops.zeros_like(queries[..., :1])
        bias = create_attention_bias(attention_mask, x.dtype)[:, None]
        weights = compute_attention_weights(scores + bias)
        return _ungroup_rows(ops.matmul(weights, values), x), _ungroup_rows(weights, x)


@keras.saving.register_keras_serializable("tf_nlm")
class CrossAttention(Attention):
    """Multi-head cross-attention, constructed like `Attention` and called like `SourceAttention`.

    The returned attention weights are averaged over the heads. A graph prunes them if unused.
    """

    def build(self, x_shape: Sequence[int | None]) -> None:
        for layer in (self.query, self.merge):  # The source may have any width.
            layer.build((None, self.width))

    def call(  # type: ignore[override]
        self, x: Tensor, source: Sequence[Tensor], attention_mask: Tensor, training: bool = False
    ) -> tuple[Tensor, Tensor]:
        keys, values = source
        queries = self.query(_group_by_source(x, attention_mask))
        output = self.attend_and_project(queries, keys, values, attention_mask, training)
        scores = ops.matmul(split_heads(queries, self.num_heads), ops.transpose(keys, (0, 1, 3, 2)))
        bias = create_attention_bias(attention_mask, x.dtype)[:, None, None]
        weights = compute_attention_weights(scores * self.head_dim**-0.5 + bias)
        return _ungroup_rows(output, x), _ungroup_rows(ops.mean(weights, axis=1), x)


def _group_by_source(x: Tensor, attention_mask: Tensor) -> Tensor:
    return ops.reshape(x, (ops.shape(attention_mask)[0], -1, x.shape[-1]))


def _ungroup_rows(values: Tensor, x: Tensor) -> Tensor:
    return reshape_with_inferred_dim(values, (*ops.shape(x)[:2], ops.shape(values)[-1]))
