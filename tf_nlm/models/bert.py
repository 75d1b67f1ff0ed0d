"""BERT."""

from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.transformer import TransformerBlock
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class BERT(Network):
    """Devlin et al. (2019), "BERT: Pre-training of Deep Bidirectional Transformers".

    The defaults are BERT-base. The pre-training heads are in `tasks.MaskedLanguageModel`.

    Args:
        width: The size of the embeddings and of each block's output.
        num_layers: The number of blocks.
        max_length: The number of position embeddings.
        num_segments: The number of segment embeddings.
        pooler: Whether to add a tanh pooling layer on the first token.
        num_heads, feedforward_width, activation, norm_epsilon, dropout, attention_dropout: See
            `tf_nlm.layers.TransformerBlock`.
    """

    fine_tuning_learning_rate = 3e-5

    def __init__(
        self,
        width: int = 768,
        num_layers: int = 12,
        num_heads: int = 12,
        feedforward_width: int | None = None,
        max_length: int = 512,
        num_segments: int = 2,
        pooler: bool = True,
        activation: str = "gelu",
        norm_epsilon: float = 1e-12,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        check_positive(
            width=width, num_layers=num_layers, num_heads=num_heads, max_length=max_length
        )
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.width = width
        self.max_length = max_length
        self.positions = TokenEmbedding(max_length, width, dtype=policy)
        self.segments = TokenEmbedding(num_segments, width, dtype=policy)
        self.norm = LayerNorm(norm_epsilon, dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.blocks = [
            TransformerBlock(
                width,
                num_heads,
                feedforward_width,
                activation=activation,
                norm_first=False,
                norm_epsilon=norm_epsilon,
                dropout=dropout,
                attention_dropout=attention_dropout,
                dtype=policy,
            )
            for _ in range(num_layers)
        ]
        self.pooling = "pooler" if pooler else "first"
        self.pooler = Linear(width, "tanh", dtype=policy) if pooler else None

    def make_vocabulary_layers(self, size: int) -> None:
        self.embedding = TokenEmbedding(size, self.width, dtype=self.dtype_policy)

    def build_weights(self) -> None:
        if self.pooler is not None:
            self.pooler.build((None, self.width))

    def call(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        self.check_length(ids.shape[1])
        x = self.embedding(ids) + self.segments(segments)  # [batch, time, width]
        x = x + self.positions(ops.arange(ops.shape(ids)[1]))
        x = self.dropout(self.norm(x), training=training)
        for block in self.blocks:
            x, _ = block(x, None, padding_mask, training=training)
        return x
