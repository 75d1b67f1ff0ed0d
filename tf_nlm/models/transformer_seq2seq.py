"""The encoder and the decoder of Vaswani et al. (2017), "Attention Is All You Need".

The blocks normalize before each sublayer (pre-norm), which trains without a long warm-up.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.positions import compute_sinusoids
from tf_nlm.layers.transformer import DecoderBlock, TransformerBlock
from tf_nlm.models.encoder_decoder import DecoderNetwork
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class TransformerEncoder(Network):
    """The Transformer encoder. The defaults are the paper's base model.

    Args:
        num_layers: The number of blocks.
        dropout: The dropout rate of the embeddings and of each sublayer's output.
        width, num_heads, feedforward_width, attention_dropout: See
            `tf_nlm.layers.TransformerBlock`.
    """

    def __init__(
        self,
        width: int = 512,
        num_layers: int = 6,
        num_heads: int = 8,
        feedforward_width: int | None = None,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, num_layers=num_layers, num_heads=num_heads)
        super().__init__(**kwargs)
        policy = self.dtype_policy
        sizes = (width, num_heads, feedforward_width)
        options: dict[str, Any] = {"dropout": dropout, "attention_dropout": attention_dropout}
        self.width = width
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.blocks = [
            TransformerBlock(*sizes, activation="relu", dtype=policy, **options)
            for _ in range(num_layers)
        ]
        self.norm = LayerNorm(dtype=policy)

    def make_vocabulary_layers(self, size: int) -> None:
        self.embedding = TokenEmbedding(size, self.width, dtype=self.dtype_policy)

    def call(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        x = _add_positional_encoding(self.embedding(ids), 0)  # [batch, time, width]
        x = self.dropout(x, training=training)
        for block in self.blocks:
            x, _ = block(x, None, padding_mask, training=training)
        return self.norm(x)


@keras.saving.register_keras_serializable("tf_nlm")
class TransformerDecoder(DecoderNetwork):
    """The Transformer decoder, with the arguments of `TransformerEncoder`.

    The state holds each block's keys and values. The returned attention weights are those of the
    penultimate block, which match word alignments best (Garg et al. 2019).
    """

    def __init__(
        self,
        width: int = 512,
        num_layers: int = 6,
        num_heads: int = 8,
        feedforward_width: int | None = None,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive(num_layers=num_layers, num_heads=num_heads)
        super().__init__(width, **kwargs)
        policy = self.dtype_policy
        sizes = (width, num_heads, feedforward_width)
        options: dict[str, Any] = {"dropout": dropout, "attention_dropout": attention_dropout}
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.blocks = [
            DecoderBlock(*sizes, activation="relu", dtype=policy, **options)
            for _ in range(num_layers)
        ]
        self.norm = LayerNorm(dtype=policy)

    def read(
        self, encoded: Tensor, padding_mask: Tensor, training: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        attentions = [block.source_attention for block in self.blocks]
        source = [tensor for layer in attentions for tensor in layer.project_key_value(encoded)]
        # The cache length must be statically unknown, so that a graph loop lets it grow.
        empty = ops.stop_gradient(source[0])[:, :, : 0 * ops.shape(encoded)[0]]
        return [*source, padding_mask], [empty] * len(source)

    def call(
        self, ids: Tensor, state: Sequence[Tensor], source: Sequence[Tensor], training: bool = False
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        x = _add_positional_encoding(
            self.embedding(ids), ops.shape(state[0])[2]
        )  # [rows, time, width]
        x = self.dropout(x, training=training)
        new_state, all_weights = [], []
        for index, block in enumerate(self.blocks):
            pair = slice(2 * index, 2 * index + 2)
            x, cache, weights = block(x, state[pair], source[pair], source[-1], training=training)
            new_state += cache
            all_weights.append(weights)
        return self.norm(x), new_state, all_weights[-2:][0]


def _add_positional_encoding(vectors: Tensor, first_position: Tensor) -> Tensor:
    _, length, width = ops.shape(vectors)
    positions = compute_sinusoids(first_position + ops.arange(length), width)
    return vectors * width**0.5 + ops.cast(positions, vectors.dtype)
