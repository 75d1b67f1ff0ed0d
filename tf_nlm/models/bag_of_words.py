"""Word vectors as an encoder."""

from typing import Any

import keras

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class BagOfWords(Network):
    """One context-independent vector per word. A classifier averages them, as in Joulin et al.
    (2017), "Bag of Tricks for Efficient Text Classification".

    A classifier or a tagger that receives `WordVectors` creates this network from them.

    Args:
        width: The size of a word embedding.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
    """

    def __init__(self, width: int = 100, embedding_dropout: float = 0.0, **kwargs: Any) -> None:
        check_positive(width=width)
        super().__init__(**kwargs)
        self.width = width
        self.embedding_dropout = embedding_dropout

    def make_vocabulary_layers(self, size: int) -> None:
        self.embedding = TokenEmbedding(
            size, self.width, self.embedding_dropout, dtype=self.dtype_policy
        )

    def call(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        return self.embedding(ids, training=training)
