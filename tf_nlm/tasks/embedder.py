"""Text embeddings from a network with no head."""

from typing import Any, Self

import keras
import numpy as np

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.pooling import check_pooling
from tf_nlm.layers.skip_initialization import skip_initialization
from tf_nlm.models.bag_of_words import BagOfWords
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor
from tf_nlm.tasks.text_task import TextTask
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.text.word_tokenizer import EOS_TOKEN, UNK_TOKEN, WordTokenizer
from tf_nlm.vectors.word_vectors import WordVectors


@keras.saving.register_keras_serializable("tf_nlm")
class Embedder(TextTask):
    """Computes embeddings with `embed` and `embed_tokens`.

    Calling it returns hidden states `[batch, time, width]`, so it can be a layer of a custom model.

    Args:
        network: A text network of `tf_nlm.models`.
        tokenizer: The tokenizer of `network`.
        pooling: `"mean"`, `"max"`, the `"first"` or `"last"` token, or BERT's `"pooler"`.
        normalize: Whether `embed` returns L2-normalized vectors.
        max_length: The maximum number of tokens in a window. Defaults to that of `network`.
        truncate_dim: If set, `embed` returns only this many leading dimensions. Truncation follows
            normalization, as in sentence-transformers.
    """

    def __init__(
        self,
        network: Network,
        tokenizer: Tokenizer,
        pooling: str = "mean",
        normalize: bool = False,
        max_length: int | None = None,
        truncate_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, tokenizer, max_length, **kwargs)
        check_pooling(pooling, network.get_pooler())
        if truncate_dim is not None:
            check_positive(truncate_dim=truncate_dim)
        self.pooling = pooling
        self.normalize = normalize
        self.truncate_dim = truncate_dim
        self.build_weights()

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.embedder import EmbedderSignatures

        return EmbedderSignatures

    @classmethod
    def from_vectors(cls, vectors: WordVectors) -> Self:
        """Creates an embedder with a `BagOfWords` network initialized from `vectors`.

        A word that is out of vocabulary even in lowercase maps to zeros.
        """
        missing = [token for token in (EOS_TOKEN, UNK_TOKEN) if token not in vectors]
        with skip_initialization():
            tokenizer = WordTokenizer([*vectors.words, *missing], "any_case")
            model = cls(BagOfWords(vectors.width), tokenizer)
        model.network.embedding.set_weights([np.pad(vectors.vectors, [(0, len(missing)), (0, 0)])])
        return model

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns hidden states `[batch, time, width]`."""
        return self.encode(inputs, training)

    def get_task_config(self) -> dict[str, Any]:
        names = ("pooling", "normalize", "max_length", "truncate_dim")
        return {name: getattr(self, name) for name in names}
