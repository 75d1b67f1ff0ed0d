"""ELMo."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.character_cnn import CharacterCNN
from tf_nlm.layers.dropout import LockedDropout
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.recurrent import Recurrent
from tf_nlm.layers.scalar_mix import ScalarMix
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor

State = Sequence[Sequence[Tensor]]


@keras.saving.register_keras_serializable("tf_nlm")
class ELMo(Network):
    """Peters et al. (2018), "Deep contextualized word representations".

    A forward and a backward language model share character-based word vectors. The call returns a
    learned weighted sum of their layers, of size `2 * width`. The defaults are the paper's.

    Args:
        width: The size of a word vector and of each LSTM's projected output.
        cell_width: The size of each LSTM's cell state.
        num_layers: The number of LSTM layers in each direction.
        residual: Whether the layers after the first add their input to their output.
        cell_clip, projection_clip: See `tf_nlm.layers.LSTMCell`.
        dropout: The dropout rate of each LSTM's input.
        character_width, filters, num_highways, activation: See `tf_nlm.layers.CharacterCNN`.
    """

    uses_character_ids = True
    max_length = 1024  # Longer text is windowed: the convolution uses up to 400 kB per word.

    def __init__(
        self,
        width: int = 512,
        cell_width: int = 4096,
        num_layers: int = 2,
        character_width: int = 16,
        filters: Sequence[int] = (32, 32, 64, 128, 256, 512, 1024),
        num_highways: int = 2,
        activation: str = "relu",
        residual: bool = True,
        cell_clip: float = 3.0,
        projection_clip: float = 3.0,
        dropout: float = 0.1,
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, cell_width=cell_width, num_layers=num_layers)
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.width = width
        self.residual = residual
        self.characters = CharacterCNN(
            character_width, filters, num_highways, activation, dtype=policy
        )
        self.projection = keras.layers.Identity(dtype=policy)
        if sum(filters) != width:
            self.projection = Linear(width, dtype=policy)
        options = {"projection": width, "cell_clip": cell_clip, "projection_clip": projection_clip}
        self.forwards, self.backwards = (
            [Recurrent("lstm", cell_width, 0.0, options, dtype=policy) for _ in range(num_layers)]
            for _ in range(2)
        )
        self.dropout = LockedDropout(dropout, dtype=policy)
        self.mix = ScalarMix(dtype=policy)

    def make_vocabulary_layers(self, size: int) -> None:
        """Does nothing: word vectors are computed from characters."""

    def read(
        self, ids: Tensor, padding_mask: Tensor, state: State | None = None, training: bool = False
    ) -> tuple[list[Tensor], State]:
        """Computes the outputs of every layer.

        Args:
            ids: The ids `[batch, time, 1 + characters]` of a `tf_nlm.text.SpellingTokenizer`.
            padding_mask: `[batch, time]`, false on padding.
            state: The final state of a previous batch, which the original implementation always
                carries over, or `None` to start from zeros.
            training: Whether dropout is active.

        Returns:
            A list of the word vectors and each layer's outputs, all `[batch, time, 2 * width]` with
            the forward direction first, and the final state.
        """
        words = self.projection(self.characters(ids[..., 1:]))
        states = iter(state or [])
        new_state = []

        def run_stack(stack: list[Recurrent], x: Tensor, mask: Tensor) -> list[Tensor]:
            outputs = [x]
            for depth, layer in enumerate(stack):
                inputs = self.dropout(x, training=training)
                output, layer_state = layer(
                    inputs, next(states, None), mask=mask, training=training
                )
                x = x + output if self.residual and depth else output
                outputs.append(x)
                new_state.append(layer_state)
            return outputs

        forwards = run_stack(self.forwards, words, padding_mask)
        backwards = run_stack(self.backwards, ops.flip(words, 1), ops.flip(padding_mask, 1))
        pairs = zip(forwards, backwards, strict=True)
        return [
            ops.concatenate([forward, ops.flip(backward, 1)], -1) for forward, backward in pairs
        ], new_state

    def call(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        return self.mix(self.read(ids, padding_mask, training=training)[0])

    def freeze(self) -> None:
        super().freeze()
        for weight in self.mix.weights:  # The downstream task trains these.
            weight.trainable = True
