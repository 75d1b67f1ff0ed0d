"""The weight-dropped LSTM."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.models.rnn import RNN
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class AWDLSTM(RNN):
    """Merity et al. (2018), "Regularizing and Optimizing LSTM Language Models".

    The defaults are the paper's. The top layer has the size of the embeddings, which are tied to
    the output. Dropout applies to words, embeddings, recurrent matrices and outputs, and two
    penalties keep the top layer's output small and smooth. The paper's variable sequence lengths
    and weight averaging are options of a training recipe.

    Args:
        activation_penalty: The coefficient of the mean square of the output after dropout (AR).
        temporal_penalty: The coefficient of the mean square of the output's change per step (TAR).
        kwargs: For these and the other arguments, see `RNN`.
    """

    def __init__(
        self,
        cell: str = "lstm",
        width: int = 1150,
        num_layers: int = 3,
        embedding_width: int = 400,
        dropout: float = 0.4,
        layer_dropout: float = 0.25,
        embedding_dropout: float = 0.1,
        weight_dropout: float = 0.5,
        activation_penalty: float = 2.0,
        temporal_penalty: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            cell,
            width,
            num_layers,
            dropout,
            embedding_width=embedding_width,
            layer_dropout=layer_dropout,
            embedding_dropout=embedding_dropout,
            weight_dropout=weight_dropout,
            **{"top_width": embedding_width, **kwargs},
        )
        self.activation_penalty = activation_penalty
        self.temporal_penalty = temporal_penalty

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        x = self.embed(ids, training)
        x, new_state = self.stack(x, state, mask=padding_mask, training=training)
        dropped = self.dropout(x, training=training)
        if training:
            self.add_loss(self.activation_penalty * _compute_mean_square(dropped))
            self.add_loss(self.temporal_penalty * _compute_mean_square(x[:, 1:] - x[:, :-1]))
        return self.projection(dropped), new_state


def _compute_mean_square(x: Tensor) -> Tensor:
    x = ops.cast(x, "float32")
    return ops.divide_no_nan(ops.sum(x * x), ops.cast(ops.size(x), "float32"))  # x may be empty.
