"""The bidirectional recurrent encoder."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.character_cnn import CharacterCNN
from tf_nlm.layers.dropout import LockedDropout
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.recurrent_stack import RecurrentStack
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class BiRNN(Network):
    """A bidirectional recurrent text encoder.

    With `filters`, it also encodes each word's characters, as in Chiu and Nichols (2016), "Named
    Entity Recognition with Bidirectional LSTM-CNNs".

    Args:
        cell: A name in `tf_nlm.layers.CELLS`.
        width: The size of each layer in each direction.
        num_layers: The number of recurrent layers.
        embedding_width: The size of a word embedding.
        dropout: The dropout rate of each layer's input.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
        character_width, filters: See `tf_nlm.layers.CharacterCNN`.
        input_scale: A multiplier of the input embeddings, which are small when tied.
    """

    pooling = "max"

    def __init__(
        self,
        cell: str = "lstm",
        width: int = 128,
        num_layers: int = 1,
        embedding_width: int = 64,
        dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        character_width: int = 16,
        filters: Sequence[int] = (),
        input_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, num_layers=num_layers, embedding_width=embedding_width)
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.embedding_width = embedding_width
        self.embedding_dropout = embedding_dropout
        self.input_scale = input_scale
        self.uses_character_ids = bool(filters)
        if filters:
            self.characters = CharacterCNN(character_width, filters, dtype=policy)
        self.dropout = LockedDropout(dropout, dtype=policy)
        self.stack = RecurrentStack(
            cell, [width] * num_layers, dropout, bidirectional=True, dtype=policy
        )

    def make_vocabulary_layers(self, size: int) -> None:
        self.embedding = TokenEmbedding(
            size, self.embedding_width, self.embedding_dropout, dtype=self.dtype_policy
        )

    def call(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        x = self.embedding(ids[..., 0] if self.uses_character_ids else ids, training=training)
        x = x * self.input_scale
        if self.uses_character_ids:
            x = ops.concatenate([x, self.characters(ids[..., 1:])], axis=-1)
        x = self.dropout(x, training=training)
        return self.stack(x, mask=padding_mask, training=training)[0]
