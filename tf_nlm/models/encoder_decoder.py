"""The network interfaces that `Seq2Seq` requires."""

from collections.abc import Sequence
from typing import Any, Self

import keras

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.embedding import TokenEmbedding, VocabularyHead
from tf_nlm.models.network import Network
from tf_nlm.models.registry import serialize_without_build_config
from tf_nlm.ops.tensors import Tensor


class DecoderNetwork(Network):
    """Base class of causal decoders that attend to a source. The head is tied to the embedding.

    A subclass implements `read` and `call`.

    Args:
        embedding_width: The size of a token embedding.
    """

    def __init__(self, embedding_width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_positive(width=embedding_width)
        self.embedding_width = embedding_width

    def make_vocabulary_layers(self, size: int) -> None:
        self.embedding = TokenEmbedding(size, self.embedding_width, dtype=self.dtype_policy)
        self.head = VocabularyHead(size, True, self.embedding, dtype=self.dtype_policy)

    def read(
        self, encoded: Tensor, padding_mask: Tensor, training: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Prepares the encoder outputs for decoding.

        Args:
            encoded: The encoder outputs `[sources, source_length, width]`.
            padding_mask: `[sources, source_length]`, false on padding.
            training: Whether dropout is active.

        Returns:
            The `source` argument of `call`, which is constant during decoding, and the initial
            state, whose tensors have one row per source.
        """
        raise NotImplementedError

    def call(
        self, ids: Tensor, state: Sequence[Tensor], source: Sequence[Tensor], training: bool = False
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Computes the hidden states of `ids`, continuing from `state`.

        Args:
            ids: Target ids `[rows, time]`. In beam search, each source has several rows.
            state: The state from `read` or from the previous call.
            source: The first result of `read`.
            training: Whether dropout is active.

        Returns:
            The hidden states `[rows, time, embedding_width]`, the next state, and the attention
            weights `[rows, time, source_length]`.
        """
        raise NotImplementedError


@keras.saving.register_keras_serializable("tf_nlm")
class EncoderDecoder(Network):
    """Sutskever et al. (2014), "Sequence to Sequence Learning with Neural Networks".

    Args:
        encoder: Any text, image or audio network.
        decoder: A `RecurrentDecoder` or a `TransformerDecoder`.
        shared_embedding: Whether a new text encoder shares the decoder's embedding and vocabulary.
            This suits two languages with the same script.

    Raises:
        TypeError: If `encoder` is not a `Network` or `decoder` is not a `DecoderNetwork`.
        ValueError: If `shared_embedding` is set and `encoder` already has a vocabulary or has a
            different embedding size.
    """

    parts = ("encoder", "decoder")

    def __init__(
        self,
        encoder: Network,
        decoder: DecoderNetwork,
        shared_embedding: bool = False,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(encoder, Network) and isinstance(decoder, DecoderNetwork)):
            raise TypeError(
                "`encoder` must be a Network and `decoder` a DecoderNetwork. "
                f"Received: {type(encoder).__name__} and {type(decoder).__name__}"
            )
        encoder_width = getattr(encoder, "embedding_width", getattr(encoder, "width", None))
        if shared_embedding and (
            encoder.vocabulary_size or encoder_width != decoder.embedding_width
        ):
            raise ValueError(
                "shared_embedding needs a new text encoder with the decoder's embedding width, "
                f"{decoder.embedding_width}. Received: width={encoder_width}, "
                f"vocabulary_size={encoder.vocabulary_size}"
            )
        super().__init__(**kwargs)
        self.encoder = encoder
        self.decoder = decoder
        self.shared_embedding = shared_embedding
        self.modality = encoder.modality
        self.fine_tuning_learning_rate = 3e-4

    def make_vocabulary_layers(self, size: int) -> None:
        self.decoder.set_vocabulary_size(size)
        if self.shared_embedding:
            self.encoder.vocabulary_size = size
            self.encoder.embedding = self.decoder.embedding

    def read(
        self, source: Tensor, padding_mask: Tensor, training: bool = False
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Encodes the ids or features `source` and returns the result of `DecoderNetwork.read`."""
        segments = keras.ops.zeros_like(padding_mask, "int32")
        encoded = self.encoder.encode(source, padding_mask, segments, training=training)
        return self.decoder.read(encoded, padding_mask, training)

    def call(
        self, source: Tensor, padding_mask: Tensor, ids: Tensor, training: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns the hidden states and the attention weights for the teacher-forced `ids`."""
        static_inputs, state = self.read(source, padding_mask, training)
        hidden, _, weights = self.decoder(ids, state, static_inputs, training=training)
        return hidden, weights

    def get_config(self) -> dict[str, Any]:
        parts = {part: serialize_without_build_config(getattr(self, part)) for part in self.parts}
        return {**super().get_config(), **parts, "shared_embedding": self.shared_embedding}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
