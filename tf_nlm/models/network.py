"""The network interface that every task requires."""

from typing import Any

import keras

from tf_nlm.ops.fork_guard import check_not_forked
from tf_nlm.ops.tensors import Tensor


class Network(keras.layers.Layer):
    """Base class of backbones: computes a hidden state per token, image region or audio step.

    A subclass creates the layers that depend on the vocabulary size in `make_vocabulary_layers`,
    and implements `call` with the arguments of `encode`.
    """

    modality = "text"
    """The input type. For `"image"` and `"audio"`, see `FeatureNetwork`."""
    parts: tuple[str, ...] = ()
    """The constructor arguments that are networks, each stored in the attribute of that name."""
    max_length: int | None = None
    """The maximum sequence length in tokens, or `None` for no limit."""
    has_hidden_states = True
    """False for a count-based network, which cannot be trained or used as an encoder."""
    uses_character_ids = False
    """Whether its ids are those of a `tf_nlm.text.SpellingTokenizer`."""
    pooling = "mean"
    """How a classifier reduces the hidden states of a text to one vector."""
    fine_tuning_learning_rate = 1e-3
    """Adam's default learning rate when `is_pretrained` is true."""
    is_pretrained = False
    """Whether its weights were loaded or copied."""

    def __init__(self, **kwargs: Any) -> None:
        check_not_forked()
        super().__init__(**kwargs)
        self.vocabulary_size: int | None = None

    def set_vocabulary_size(self, size: int) -> None:
        """Creates the layers that depend on the vocabulary size, unless they already exist.

        Args:
            size: The number of tokens in the vocabulary.

        Raises:
            ValueError: If the network was already built for a different size.
        """
        if self.vocabulary_size == size:
            return
        if self.vocabulary_size is not None:
            raise ValueError(
                f"the network was built for {self.vocabulary_size} tokens, "
                f"but the tokenizer has {size}"
            )
        self.vocabulary_size = size
        self.make_vocabulary_layers(size)
        self.build_weights()

    def make_vocabulary_layers(self, size: int) -> None:
        """Creates the embedding and, if the network has one, the head for `size` tokens."""
        raise NotImplementedError

    def build_weights(self) -> None:
        """Builds the weights that the first call does not build, or that are needed before it."""

    def build(self, *shapes: Any) -> None:
        if self.vocabulary_size is None:
            raise ValueError(
                "`vocabulary_size` is not set: pass the network to a task, or call "
                "set_vocabulary_size, before using it"
            )

    def encode(
        self, ids: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        """Computes the hidden states of a batch.

        Args:
            ids: Token ids `[batch, time]`.
            padding_mask: `[batch, time]`, false on trailing padding.
            segments: `[batch, time]`, 1 on the second text of a pair and 0 elsewhere.
            training: Whether dropout is active.

        Returns:
            The hidden states `[batch, time, width]`.
        """
        return self(ids, padding_mask, segments, training=training)

    def get_pooler(self) -> keras.layers.Layer | None:
        """Returns the layer that the pooling `"pooler"` applies, if the network has one."""
        return self.pooler if self.pooling == "pooler" else None

    def freeze(self) -> None:
        """Makes the pre-trained weights non-trainable."""
        for weight in self.weights:
            weight.trainable = False

    def freeze_heads(self, keeps_pooler: bool = False) -> None:
        """Freezes the head and, unless `keeps_pooler`, the pooler. `encode` uses neither."""
        for name in ("head",) if keeps_pooler else ("head", "pooler"):
            if (layer := getattr(self, name, None)) is not None:
                layer.trainable = False

    def check_length(self, length: Any) -> None:
        """Raises `ValueError` if `length` is statically known and exceeds `max_length`."""
        if isinstance(length, int) and self.max_length and length > self.max_length:
            raise ValueError(
                f"the network takes at most {self.max_length} tokens per sequence (`max_length`). "
                f"Received: {length}"
            )


class FeatureNetwork(Network):
    """Base class of image and audio backbones, which have no vocabulary.

    The non-trainable `features` are computed once per input, and `encode` takes them instead of
    ids.
    """

    feature_width: int

    def make_vocabulary_layers(self, size: int) -> None:
        """Does nothing: the network has no vocabulary."""

    def build(self, *shapes: Any) -> None:
        """Skips the base class's check that `vocabulary_size` is set."""
