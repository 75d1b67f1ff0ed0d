"""The Transformer language model."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.dropout import LockedDropout
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.transformer import TransformerBlock
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class Transformer(CausalNetwork):
    """A Transformer-XL language model: the decoder of Vaswani et al. (2017), "Attention Is All You
    Need", with the relative positions of Dai et al. (2019).

    The sinusoids encode the distance between two tokens instead of a position in a window, so every
    token has a full context. The state holds each layer's last keys and values.

    Args:
        width: The size of the embeddings and of each block's output.
        num_layers: The number of blocks.
        num_heads: The number of attention heads per block.
        feedforward_width: The size of each feed-forward layer. Defaults to `4 * width`.
        context: The number of previous positions that each block attends to.
        dropout: The dropout rate of each sublayer's output and of the feed-forward activations.
        attention_dropout: The dropout rate of the attention weights.
        input_dropout, output_dropout: Locked dropout before the first block and after the last.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
        tied: Whether the output embeddings are tied to the input embeddings.
    """

    def __init__(
        self,
        width: int = 256,
        num_layers: int = 3,
        num_heads: int = 4,
        feedforward_width: int | None = None,
        context: int = 64,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        input_dropout: float = 0.0,
        output_dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        tied: bool = True,
        **kwargs: Any,
    ) -> None:
        check_positive(num_layers=num_layers, num_heads=num_heads, context=context)
        super().__init__(width, tied, embedding_dropout, **kwargs)
        policy = self.dtype_policy
        self.input_dropout = LockedDropout(input_dropout, dtype=policy)
        self.blocks = [
            TransformerBlock(
                width,
                num_heads,
                feedforward_width,
                activation="relu",
                context=context,
                dropout=dropout,
                attention_dropout=attention_dropout,
                unit_dropout=dropout,
                dtype=policy,
            )
            for _ in range(num_layers)
        ]
        self.norm = LayerNorm(1e-5, dtype=policy)
        self.output_dropout = LockedDropout(output_dropout, dtype=policy)

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        return [block.attention.create_cache(batch_size) for block in self.blocks]

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        x = self.embedding(ids, training=training) * self.width**0.5  # [batch, time, width]
        x = self.input_dropout(x, training=training)
        new_state = []
        for block, cache in zip(self.blocks, state, strict=True):
            x, cache = block(x, cache, padding_mask, training=training)
            new_state.append(cache)
        return self.output_dropout(self.norm(x), training=training), new_state
