"""A wrapper that adds the fused loss to a custom Keras model."""

from typing import Any

import keras

from tf_nlm.layers.embedding import TokenEmbedding, VocabularyHead
from tf_nlm.layers.weight_names import get_named_layers
from tf_nlm.ops.tensors import Tensor
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.task import Task


@keras.saving.register_keras_serializable("tf_nlm")
class WithVocabularyHead(FusedLossMixin, Task):
    """Adds a vocabulary projection to a model that outputs hidden states.

    `fit` and `evaluate` use the fused op and never materialize the logits. `predict` and direct
    calls return logits.

    Args:
        body: A Keras model or layer with one output, `[..., width]`. Its mask is respected.
        vocabulary_size: The number of classes. Required unless `tied_to` is set.
        tied_to: An embedding layer inside `body`, whose matrix the head shares.
        use_bias: Whether each class has a bias.
        gradient: `"exact"` or `"sampled"`, as in `tf_nlm.ops.linear_cross_entropy`.

    Raises:
        ValueError: If `tied_to` is not inside `body`, or neither it nor `vocabulary_size` is set.

    >>> embedding = keras.layers.Embedding(50, 8, mask_zero=True)
    >>> body = keras.Sequential([embedding, keras.layers.GRU(8, return_sequences=True)])
    >>> tuple(WithVocabularyHead(body, tied_to=embedding)(keras.ops.ones((2, 5), "int32")).shape)
    (2, 5, 50)
    """

    def __init__(
        self,
        body: keras.layers.Layer,
        vocabulary_size: int | None = None,
        tied_to: keras.layers.Layer | None = None,
        use_bias: bool = True,
        gradient: str = "exact",
        **kwargs: Any,
    ) -> None:
        super().__init__(gradient, **kwargs)
        self.body = body
        self._tied_index = None
        if tied_to is not None:
            embeddings = _find_embedding_layers(body)
            if tied_to not in embeddings:
                raise ValueError(
                    f"`tied_to` must be an embedding layer inside the body. Received: {tied_to!r}"
                )
            self._tied_index = embeddings.index(tied_to)
            if not tied_to.built:
                tied_to.build((None,))
            vocabulary_size = vocabulary_size or tied_to.embeddings.shape[0]
        if vocabulary_size is None:
            raise ValueError("either `vocabulary_size` or `tied_to` is required. Received: neither")
        self.head = VocabularyHead(vocabulary_size, use_bias, tied_to, dtype=self.dtype_policy)

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        hidden = self.body(inputs, training=training)
        if keras.tree.is_nested(hidden):
            raise ValueError("the body must return one tensor of hidden states, not several")
        if not self.head.built:
            self.head.build(hidden.shape)
        return hidden

    def get_config(self) -> dict[str, Any]:
        """Returns the Keras config, with `tied_to` as an index among the body's embeddings."""
        return {
            **self.get_base_config(),
            "gradient": self.gradient,
            "body": keras.saving.serialize_keras_object(self.body),
            "vocabulary_size": self.head.vocabulary_size,
            "tied_to": self._tied_index,
            "use_bias": self.head.use_bias,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WithVocabularyHead":
        """Creates a model from the result of `get_config`."""
        body = keras.saving.deserialize_keras_object(config["body"])
        index = config["tied_to"]
        tied_to = None if index is None else _find_embedding_layers(body)[index]
        return cls(**{**config, "body": body, "tied_to": tied_to})


def _find_embedding_layers(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    return [sublayer for _, sublayer in get_named_layers(layer) if _is_embedding(sublayer)]


def _is_embedding(layer: keras.layers.Layer) -> bool:
    return isinstance(layer, keras.layers.Embedding | TokenEmbedding)
