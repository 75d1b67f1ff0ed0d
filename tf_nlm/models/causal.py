"""The network interface that `LanguageModel` requires."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.data.stream import TokenStream
from tf_nlm.layers.embedding import TokenEmbedding, VocabularyHead
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor


class CausalNetwork(Network):
    """Base class of networks that encode ids from left to right, with one hidden state per id.

    A subclass implements `initial_state` and `call`, which starts from `self.embedding`.
    `set_vocabulary_size` creates that layer and `self.head` once a task supplies a tokenizer.

    Args:
        width: The size of a token embedding.
        tied: Whether the output embeddings are tied to the input embeddings.
        embedding_dropout: The fraction of the vocabulary that is dropped in each training step.
    """

    has_output_bias = True

    def __init__(
        self, width: int, tied: bool = True, embedding_dropout: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_positive(width=width)
        self.width = width
        self.tied = tied
        self.embedding_dropout = embedding_dropout

    def make_vocabulary_layers(self, size: int) -> None:
        policy = self.dtype_policy
        self.embedding = TokenEmbedding(size, self.width, self.embedding_dropout, dtype=policy)
        self.head: Any = VocabularyHead(
            size, self.has_output_bias, self.embedding if self.tied else None, dtype=policy
        )

    def build_weights(self) -> None:
        hidden, _ = self(ops.zeros((1, 1), "int32"), self.initial_state(1))
        self.head.build(hidden.shape)

    def adapt(self, stream: TokenStream, end_id: int) -> None:
        """Estimates the count-based parameters, before any gradient step.

        Args:
            stream: The token ids of the training text.
            end_id: The id of the end-of-sentence token.
        """
        self.head.initialize_unigram_bias(stream)

    def encode(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        return self(ids, self.initial_state(ops.shape(ids)[0]), training=training)[0]

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        """Returns the state before any input: tensors whose first axis has size `batch_size`.

        The shapes are fixed unless the network has a `max_length`. In that case they may grow, and
        no state is carried from one window of a token stream to the next.
        """
        raise NotImplementedError

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Computes the hidden states of `ids`, continuing from `state`.

        Args:
            ids: Token ids `[batch, time]`.
            state: The result of `initial_state` or of the previous call.
            padding_mask: `[batch, time]`, false on trailing padding, which must not change the
                state.
            training: Whether dropout is active.

        Returns:
            The hidden states `[batch, time, width]` and the next state.
        """
        raise NotImplementedError
