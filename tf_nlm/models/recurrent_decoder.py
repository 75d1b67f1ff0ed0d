"""The recurrent decoder with attention."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.cross_attention import SourceAttention
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.recurrent import Recurrent
from tf_nlm.models.encoder_decoder import DecoderNetwork
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class RecurrentDecoder(DecoderNetwork):
    """Bahdanau et al. (2015), "Neural Machine Translation by Jointly Learning to Align and
    Translate", with the layout of Wu et al. (2016).

    The bottom layer's output is the attention query, and the layers above receive the context
    vector. No recurrence depends on the attention, so each layer processes a whole target in one
    fused loop.

    Args:
        cell: A name in `tf_nlm.layers.CELLS`.
        width: The size of each layer and of the projected encoder outputs.
        num_layers: The number of recurrent layers.
        embedding_width: The size of a token embedding.
        attention, key_width: The `score` (`"additive"`, `"dot"` or `"none"`) and `key_width` of
            `tf_nlm.layers.SourceAttention`.
        dropout: The dropout rate of the encoder outputs, the embeddings and each layer's output.
    """

    def __init__(
        self,
        cell: str = "lstm",
        width: int = 256,
        num_layers: int = 2,
        embedding_width: int = 192,
        attention: str = "additive",
        key_width: int = 128,
        dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, num_layers=num_layers, key_width=key_width)
        super().__init__(embedding_width, **kwargs)
        policy = self.dtype_policy
        self.source_projection = Linear(width, dtype=policy)
        self.source_norm = LayerNorm(dtype=policy)
        self.bridge = Linear(width, "tanh", dtype=policy)
        self.levels = [Recurrent(cell, width, dtype=policy) for _ in range(num_layers)]
        self.attention = SourceAttention(attention, key_width, dtype=policy)
        self.readout = Linear(embedding_width, "tanh", dtype=policy)
        self.norm = LayerNorm(dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)

    def read(
        self, encoded: Tensor, padding_mask: Tensor, training: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        values = self.source_norm(self.source_projection(self.dropout(encoded, training=training)))
        mask = ops.cast(padding_mask, values.dtype)[..., None]
        initial_state = self.bridge(ops.sum(values * mask, 1) / ops.sum(mask, 1))
        state = [initial_state for layer in self.levels for _ in layer.cell.state_size]
        return [*self.attention.project_key_value(values), padding_mask], state

    def call(
        self, ids: Tensor, state: Sequence[Tensor], source: Sequence[Tensor], training: bool = False
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        x = self.embedding(ids) * self.embedding_width**0.5  # [rows, time, width]
        x = self.dropout(x, training=training)
        state_count = len(state) // len(self.levels)
        new_state = []
        for index, layer in enumerate(self.levels):
            x, layer_state = layer(x, state[index * state_count :][:state_count], training=training)
            new_state += layer_state
            if index == 0:
                context, weights = self.attention(x, source[:2], source[2])
            x = self.dropout(ops.concatenate([x, context], axis=-1), training=training)
        return self.norm(self.readout(x)), new_state, weights
