"""The recurrent language model."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.dropout import create_sequence_dropout
from tf_nlm.layers.recurrent_stack import RecurrentStack
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class RNN(CausalNetwork):
    """A recurrent language model with any cell: Mikolov et al. (2010), "Recurrent neural network
    based language model".

    With the Elman cell, each layer computes `h[t] = activation(x[t] U + h[t - 1] W + b)`. With two
    LSTM layers and dropout between them, this is the network of Zaremba et al. (2014).

    Args:
        cell: `"elman"`, `"lstm"`, `"gru"`, `"simplified_gru"` or `"highway"`.
        width: The size of each layer.
        num_layers: The number of recurrent layers.
        dropout: The dropout rate of the top layer's output.
        input_dropout, layer_dropout: The dropout rates of the embeddings and between layers. Both
            default to `dropout`.
        locked_dropout: Whether these three dropouts use the same mask at every time step.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
        weight_dropout, state_dropout: See `tf_nlm.layers.Recurrent`.
        tied: Whether the output embeddings are tied to the input embeddings.
        embedding_width: If set, the size of the embeddings, to which the top layer's output is
            projected. The state can then encode more than the next word.
        top_width: The size of the top layer. Defaults to `width`.
        residual: Whether a layer's input is added to its output when their sizes match.
        input_scale: A multiplier of the input embeddings, which are small when tied.
        activation, slow_fraction: See `tf_nlm.layers.ElmanCell`.
        projection: See `tf_nlm.layers.LSTMCell`.
        depth: See `tf_nlm.layers.HighwayCell`.
    """

    def __init__(
        self,
        cell: str = "elman",
        width: int = 256,
        num_layers: int = 1,
        dropout: float = 0.0,
        input_dropout: float | None = None,
        embedding_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        tied: bool = True,
        embedding_width: int | None = None,
        input_scale: float = 1.0,
        activation: str = "tanh",
        slow_fraction: float = 0.0,
        *,
        layer_dropout: float | None = None,
        locked_dropout: bool = True,
        state_dropout: float = 0.0,
        top_width: int | None = None,
        residual: bool = False,
        projection: int | None = None,
        depth: int = 3,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, num_layers=num_layers, depth=depth)
        super().__init__(embedding_width or width, tied, embedding_dropout, **kwargs)
        policy = self.dtype_policy
        cell_options: dict[str, dict[str, Any]] = {
            "elman": {"activation": activation, "slow_fraction": slow_fraction},
            "lstm": {"projection": projection},
            "highway": {"depth": depth},
        }
        self.input_scale = input_scale
        input_rate = dropout if input_dropout is None else input_dropout
        self.input_dropout = create_sequence_dropout(input_rate, locked_dropout, policy)
        self.stack = RecurrentStack(
            cell,
            [*[width] * (num_layers - 1), top_width or width],
            dropout=dropout if layer_dropout is None else layer_dropout,
            locked_dropout=locked_dropout,
            residual=residual,
            weight_dropout=weight_dropout,
            state_dropout=state_dropout,
            cell_options=cell_options.get(cell),
            dtype=policy,
        )
        self.dropout = create_sequence_dropout(dropout, locked_dropout, policy)
        self.projection = keras.layers.Identity(dtype=policy)
        if self.stack.output_width != self.width:
            self.projection = keras.layers.Dense(self.width, use_bias=False, dtype=policy)

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        return self.stack.initial_state(batch_size)

    def embed(self, ids: Tensor, training: bool) -> Tensor:
        """Returns the input of the first recurrent layer: the scaled embeddings after dropout."""
        x = self.embedding(ids, training=training) * self.input_scale  # [batch, time, width]
        return self.input_dropout(x, training=training)

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        x = self.embed(ids, training)
        x, new_state = self.stack(x, state, mask=padding_mask, training=training)
        return self.projection(self.dropout(x, training=training)), new_state
