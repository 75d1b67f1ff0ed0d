"""The recurrent highway network."""

from typing import Any

import keras

from tf_nlm.models.rnn import RNN


@keras.saving.register_keras_serializable("tf_nlm")
class RHN(RNN):
    """Zilly et al. (2017), "Recurrent Highway Networks": an RNN with a deep state transition.

    A stacked RNN applies one transformation to its state per token. This network applies `depth`
    highway layers, each `s += sigmoid(s T + b) * (tanh(s H + c) - s)`, so the transition can be a
    complex function while gradients still flow through the carry gates. `tf_nlm.layers.HighwayCell`
    implements the transition. For the other arguments, see `RNN`.
    """

    def __init__(self, cell: str = "highway", depth: int = 3, **kwargs: Any) -> None:
        super().__init__(cell, depth=depth, **kwargs)
