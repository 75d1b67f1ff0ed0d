"""Transformer blocks."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_nlm.common.validation import check_choice
from tf_nlm.layers.attention import Attention
from tf_nlm.layers.cross_attention import CrossAttention
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.relative_attention import RelativeAttention
from tf_nlm.ops.dense.portable import ACTIVATIONS
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class TransformerBlock(keras.layers.Layer):
    """Self-attention and a feed-forward layer, each with a residual connection and normalization.

    The call passes `cache` and `attention_mask` to the attention layer, and returns the output and
    the updated cache.

    Args:
        width, num_heads, causal: See `Attention`.
        feedforward_width: The size of the feed-forward layer. Defaults to `4 * width`.
        activation: The feed-forward activation. See `Linear`.
        norm_first: Whether to normalize before each sublayer (GPT-2) or after the residual
            connection (BERT).
        norm_epsilon: Added to the variance in layer normalization.
        context: If set, the attention is a `RelativeAttention` over this many previous positions.
        dropout: The dropout rate of each sublayer's output.
        attention_dropout: The dropout rate of the attention weights.
        unit_dropout: The dropout rate of the feed-forward activations.

    Raises:
        ValueError: If `activation` is unknown or `width` is not a multiple of `num_heads`.
    """

    def __init__(
        self,
        width: int,
        num_heads: int,
        feedforward_width: int | None = None,
        *,
        causal: bool = False,
        activation: str = "gelu",
        norm_first: bool = True,
        norm_epsilon: float = 1e-5,
        context: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        unit_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("activation", activation, list(ACTIVATIONS))
        policy = self.dtype_policy
        self.norm_first = norm_first
        self.attention_norm = LayerNorm(norm_epsilon, dtype=policy)
        self.attention = (
            Attention(width, num_heads, attention_dropout, causal, dtype=policy)
            if context is None
            else RelativeAttention(width, num_heads, context, attention_dropout, dtype=policy)
        )
        self.feedforward_norm = LayerNorm(norm_epsilon, dtype=policy)
        self.widen = Linear(feedforward_width or 4 * width, activation, dtype=policy)
        self.narrow = Linear(width, dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.unit_dropout = keras.layers.Dropout(unit_dropout, dtype=policy)

    def build(self, x_shape: Sequence[int | None]) -> None:
        for layer in (self.attention_norm, self.attention, self.feedforward_norm, self.widen):
            layer.build(x_shape)
        self.narrow.build((None, self.widen.units))

    def call(
        self,
        x: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, Any]:
        x, cache = self.attend(x, cache, attention_mask, training)
        return self.feed_forward(x, training), cache

    def attend(
        self, x: Tensor, cache: Any, attention_mask: Tensor | None, training: bool
    ) -> tuple[Tensor, Any]:
        """Applies the self-attention sublayer. Returns its output and the updated cache."""
        inputs = self.attention_norm(x) if self.norm_first else x
        output, cache = self.attention(inputs, cache, attention_mask, training=training)
        x = x + self.dropout(output, training=training)
        return x if self.norm_first else self.attention_norm(x), cache

    def feed_forward(self, x: Tensor, training: bool) -> Tensor:
        """Applies the feed-forward sublayer."""
        activations = self.widen(self.feedforward_norm(x) if self.norm_first else x)
        activations = self.unit_dropout(activations, training=training)
        x = x + self.dropout(self.narrow(activations), training=training)
        return x if self.norm_first else self.feedforward_norm(x)


@keras.saving.register_keras_serializable("tf_nlm")
class DecoderBlock(TransformerBlock):
    """A causal `TransformerBlock` with cross-attention before its feed-forward layer.

    The call passes `source` and `attention_mask` to `CrossAttention`, and returns the output, the
    updated cache and the cross-attention weights. The arguments are those of `TransformerBlock`.
    """

    def __init__(
        self, width: int, num_heads: int, feedforward_width: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(width, num_heads, feedforward_width, causal=True, **kwargs)
        policy, dropout_rate = self.dtype_policy, self.attention.dropout.rate
        self.source_norm = LayerNorm(self.attention_norm.epsilon, dtype=policy)
        self.source_attention = CrossAttention(width, num_heads, dropout_rate, dtype=policy)

    def call(  # type: ignore[override]
        self, x: Tensor, cache: Any, source: Any, attention_mask: Tensor, training: bool = False
    ) -> tuple[Tensor, Any, Tensor]:
        x, cache = self.attend(x, cache, None, training)
        inputs = self.source_norm(x) if self.norm_first else x
        output, weights = self.source_attention(inputs, source, attention_mask, training=training)
        x = x + self.dropout(output, training=training)
        x = x if self.norm_first else self.source_norm(x)
        return self.feed_forward(x, training), cache, weights
