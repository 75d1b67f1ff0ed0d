"""GPT and GPT-2."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.transformer import TransformerBlock
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class GPT(CausalNetwork):
    """Radford et al. (2019), "Language Models are Unsupervised Multitask Learners".

    The defaults are the smallest GPT-2. With `norm_first=False, max_length=512` it is the original
    GPT of 2018. The state is a growing cache: the attention mask, then each block's keys and
    values.

    Args:
        width: The size of the embeddings and of each block's output.
        num_layers: The number of blocks.
        max_length: The number of position embeddings.
        input_dropout: The dropout rate of the embeddings. Defaults to `dropout`.
        tied: Whether the output embeddings are tied to the input embeddings.
        num_heads, feedforward_width, activation, norm_first, norm_epsilon, dropout,
            attention_dropout: See `tf_nlm.layers.TransformerBlock`.
    """

    has_output_bias = False
    pooling = "last"
    fine_tuning_learning_rate = 5e-5

    def __init__(
        self,
        width: int = 768,
        num_layers: int = 12,
        num_heads: int = 12,
        feedforward_width: int | None = None,
        max_length: int = 1024,
        activation: str = "gelu_tanh",
        norm_first: bool = True,
        norm_epsilon: float = 1e-5,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        input_dropout: float | None = None,
        tied: bool = True,
        **kwargs: Any,
    ) -> None:
        check_positive(num_layers=num_layers, num_heads=num_heads, max_length=max_length)
        super().__init__(width, tied, **kwargs)
        policy = self.dtype_policy
        self.max_length = max_length
        self.positions = TokenEmbedding(max_length, width, dtype=policy)
        input_rate = dropout if input_dropout is None else input_dropout
        self.input_dropout = keras.layers.Dropout(input_rate, dtype=policy)
        self.blocks = [
            TransformerBlock(
                width,
                num_heads,
                feedforward_width,
                causal=True,
                activation=activation,
                norm_first=norm_first,
                norm_epsilon=norm_epsilon,
                dropout=dropout,
                attention_dropout=attention_dropout,
                dtype=policy,
            )
            for _ in range(num_layers)
        ]
        self.norm = keras.layers.Identity(dtype=policy)
        if norm_first:  # Otherwise the last block's output is already normalized.
            self.norm = LayerNorm(norm_epsilon, dtype=policy)

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        cache = self.blocks[0].attention.create_cache(batch_size)
        return [ops.zeros((batch_size, 0), "int32"), *cache * len(self.blocks)]

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        self.check_length(ids.shape[1])
        mask = ops.cast(ops.ones_like(ids) if padding_mask is None else padding_mask, "int32")
        # Padding stays in the cache, where it takes no position and is masked for every query.
        positions = (ops.sum(state[0], 1, keepdims=True) + ops.cumsum(mask, 1) - 1) * mask
        attention_mask = ops.concatenate([state[0], mask], axis=1)

        x = self.embedding(ids, training=training) + self.positions(positions)
        x = self.input_dropout(x, training=training)  # [batch, time, width]
        new_state = [attention_mask]
        for block, keys, values in zip(self.blocks, state[1::2], state[2::2], strict=True):
            x, cache = block(x, [keys, values], attention_mask, training=training)
            new_state += cache
        return self.norm(x), new_state
