"""The feed-forward language model."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_choice, check_positive
from tf_nlm.layers.sliding_state import NO_TOKEN, update_sliding_state
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class FNN(CausalNetwork):
    """Bengio et al. (2003), "A Neural Probabilistic Language Model".

    `x` concatenates the embeddings of the last `context` words, and the logits are
    `b + x W + tanh(d + x H) U`. The state holds the ids of the previous words.

    Args:
        context: The number of words that a prediction depends on.
        width: The size of the hidden layer.
        embedding_width: The size of a word embedding.
        activation: `"tanh"`, or the cheaper `"hard_tanh"` of Collobert et al. (2011).
        direct: Whether to add direct connections, the term `x W`.
        tied: Whether the output embeddings are tied to the input embeddings, in which case the
            features are projected to `embedding_width`. The paper's network is untied.
        dropout, input_dropout: The dropout rates of the hidden layer and of `x`.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
        input_scale: A multiplier of the input embeddings, which are small when tied.
    """

    def __init__(
        self,
        context: int = 4,
        width: int = 256,
        embedding_width: int = 128,
        activation: str = "tanh",
        direct: bool = False,
        tied: bool = True,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        input_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        check_positive(context=context, width=width)
        check_choice("activation", activation, ("tanh", "hard_tanh"))
        super().__init__(embedding_width, tied, embedding_dropout, **kwargs)
        policy = self.dtype_policy
        self.context = context
        self.direct = direct
        self.input_scale = input_scale
        self.input_dropout = keras.layers.Dropout(input_dropout, dtype=policy)
        self.hidden = keras.layers.Dense(width, activation, dtype=policy)
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        self.projection = keras.layers.Identity(dtype=policy)
        if tied:
            self.projection = keras.layers.Dense(embedding_width, use_bias=False, dtype=policy)

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        return [ops.full((batch_size, self.context - 1), NO_TOKEN, "int32")]

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        context_ids, history = update_sliding_state(state[0], ids, padding_mask)
        # Positions before the start of the text get zero vectors, as dropped words do.
        is_word = ops.concatenate([state[0] != NO_TOKEN, ops.ones_like(ids, "bool")], axis=1)
        vectors = self.embedding(ops.where(is_word, context_ids, 0), training=training)
        vectors *= ops.cast(is_word, vectors.dtype)[..., None] * self.input_scale
        sequence_length = ops.shape(ids)[1]
        x = ops.concatenate([vectors[:, i : i + sequence_length] for i in range(self.context)], -1)
        x = self.input_dropout(x, training=training)  # [batch, time, context * embedding width]
        hidden = self.dropout(self.hidden(x), training=training)
        features = ops.concatenate([hidden, x], axis=-1) if self.direct else hidden
        return self.projection(features), [history]
