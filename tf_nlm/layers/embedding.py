"""The input and output layers of a language model: token embedding and vocabulary projection."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.data.stream import TokenStream, count_ids
from tf_nlm.layers.skip_initialization import get_initializer
from tf_nlm.ops.cross_entropy import linear_cross_entropy
from tf_nlm.ops.dense import dense
from tf_nlm.ops.dispatch import get_requested_kernels
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class TokenEmbedding(keras.layers.Layer):
    """Looks up a vector for each id. Id 0 is an ordinary token, not padding.

    Args:
        vocabulary_size: The number of ids.
        width: The size of each vector.
        dropout: The fraction of the vocabulary that is zeroed in each training call (Gal and
            Ghahramani 2016).
    """

    def __init__(
        self, vocabulary_size: int, width: int, dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # Half precision would round ids that arrive as floats.
        self.vocabulary_size = vocabulary_size
        self.word_dropout = keras.layers.Dropout(dropout, dtype=self.dtype_policy)
        self.embeddings = self.add_weight(
            shape=(vocabulary_size, width),
            initializer=get_initializer(keras.initializers.RandomUniform(-0.1, 0.1)),
            name="embeddings",
            autocast=False,
        )

    def call(self, ids: Tensor, training: bool = False) -> Tensor:
        if keras.backend.is_float_dtype(ids.dtype):  # `keras.Sequential` builds on float inputs.
            ids = ops.cast(ids, "int32")
        # `take` wraps negative ids around. Mapping them out of range makes them raise an error.
        ids = ops.where(ids < 0, ids - self.vocabulary_size, ids)
        # The reshape makes TensorFlow's gradient dense. A sparse gradient is slow to add to a tied
        # head's, and its norm, which Keras uses for clipping, is wrong when an id repeats.
        embedding_matrix = ops.reshape(self.embeddings, self.embeddings.shape)
        vectors = ops.cast(ops.take(embedding_matrix, ids, axis=0), self.compute_dtype)
        if training and self.word_dropout.rate:
            dropout_mask = self.word_dropout(ops.ones((self.vocabulary_size, 1)), training=True)
            vectors *= ops.take(dropout_mask, ids, axis=0)
        return vectors


@keras.saving.register_keras_serializable("tf_nlm")
class VocabularyHead(keras.layers.Layer):
    """Projects hidden states to vocabulary logits. `loss` computes the fused cross-entropy.

    Args:
        vocabulary_size: The number of classes.
        use_bias: Whether each class has a bias.
        tied_to: An embedding layer whose `embeddings` are used as the output embeddings (Press and
            Wolf 2017). The parent model saves that layer and ties the head again on loading.
    """

    def __init__(
        self,
        vocabulary_size: int,
        use_bias: bool = True,
        tied_to: keras.layers.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.use_bias = use_bias
        # A closure, so that Keras does not track and save the embedding as part of this layer.
        self._tied_table = None if tied_to is None else lambda: tied_to.embeddings
        self.supports_masking = True
        self.supports_jit = get_requested_kernels() != "cuda"

    def build(self, hidden_shape: Sequence[int | None]) -> None:
        shape = (self.vocabulary_size, hidden_shape[-1])
        if self._tied_table is None:
            # Muon identifies embeddings by their weight name.
            self.own_table = self.add_weight(
                shape=shape, initializer="glorot_uniform", name="output_embeddings", autocast=False
            )
        elif tuple(self.table.shape) != shape:
            raise ValueError(
                f"`tied_to`: a tied table must have shape (vocabulary_size, width) = {shape}. "
                f"Received: shape={tuple(self.table.shape)}"
            )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                shape=shape[:1], initializer="zeros", name="bias", autocast=False
            )

    @property
    def table(self) -> keras.Variable:
        """The output embeddings `[vocabulary_size, width]`, tied or untied."""
        return self.own_table if self._tied_table is None else self._tied_table()

    def call(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else ops.cast(self.bias, hidden.dtype)
        return dense(hidden, ops.cast(self.table, hidden.dtype), bias, is_transposed=True)

    def initialize_unigram_bias(self, stream: TokenStream) -> None:
        """Sets the bias to the unigram log probabilities of `stream`, to speed up training."""
        if self.bias is not None:
            smoothed = count_ids(stream, self.vocabulary_size) + 1
            self.bias.assign(np.log(smoothed / smoothed.sum()))

    def loss(self, labels: Tensor, hidden: Tensor, **options: Any) -> Tensor:
        """Computes `tf_nlm.ops.linear_cross_entropy` with this layer's `table` and `bias`.

        Args:
            labels: Class ids `[...]`.
            hidden: Hidden states `[..., width]`.
            options: Keyword arguments of `linear_cross_entropy`.

        Returns:
            The loss, reduced as `options` specify.
        """
        return linear_cross_entropy(labels, hidden, self.table, bias=self.bias, **options)

    def compute_output_shape(self, hidden_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*hidden_shape[:-1], self.vocabulary_size)

    def get_config(self) -> dict[str, Any]:
        if self._tied_table is not None:
            raise ValueError(
                "a VocabularyHead with `tied_to` cannot be serialized: create it in your model's "
                "__init__, or use tf_nlm.tasks.WithVocabularyHead"
            )
        config = {"vocabulary_size": self.vocabulary_size, "use_bias": self.use_bias}
        return {**super().get_config(), **config}
