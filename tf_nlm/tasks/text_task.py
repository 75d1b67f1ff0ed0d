"""The base class of text tasks: batching, pooling and embedding."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import Floats
from tf_nlm.common.validation import check_positive, validate_text_list
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.layers.embedding import TokenEmbedding
from tf_nlm.layers.pooling import pool_hidden_states
from tf_nlm.layers.skip_initialization import skip_initialization
from tf_nlm.layers.weight_names import get_named_weights
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.packing import EncodedWindow, Inputs, Packer, Text, collate_windows
from tf_nlm.tasks.network_task import NetworkTask, TensorMethod, bind_tokenizer
from tf_nlm.text.spelling_tokenizer import SpellingTokenizer
from tf_nlm.text.tokenizer import Tokenizer

ENCODER_BATCH_TOKENS = 1024
"""Tokens per inference batch: a trade-off between matrix multiplication efficiency and padding."""
DEFAULT_WINDOW_LENGTH = 4096
"""Bounds the memory use of a network that has no `max_length`."""


class TextTask(NetworkTask):
    """The base class of the tasks that encode text.

    Args:
        network: A text network of `tf_nlm.models`.
        tokenizer: Sets the vocabulary, and is saved with the model.
        max_length: The maximum number of tokens in a window. Defaults to that of `network`.

    Raises:
        TypeError: If `network` is not a `Network`, or `tokenizer` is not a `Tokenizer`.
        ValueError: If `network` is not a single text network, or `max_length` is out of range.
    """

    pooling = "mean"
    normalize = False
    truncate_dim: int | None = None

    def __init__(
        self, network: Network, tokenizer: Tokenizer, max_length: int | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(network, Network) or not isinstance(tokenizer, Tokenizer):
            raise TypeError(
                f"{type(self).__name__} takes a network of tf_nlm.models and a tokenizer of "
                f"tf_nlm.text. Received: network={type(network).__name__}, "
                f"tokenizer={type(tokenizer).__name__}"
            )
        if network.modality != "text" or network.parts:
            raise ValueError(f"a {type(self).__name__} cannot use a {type(network).__name__}")
        if max_length is not None:
            check_positive(max_length=max_length)
        network.check_length(max_length)
        super().__init__(network, **kwargs)
        bind_tokenizer(network, tokenizer)
        self.tokenizer = tokenizer
        self.max_length = max_length or network.max_length

    def get_trace_settings(self) -> Hashable:
        return self.pooling, self.normalize

    def create_packer(self, truncation: bool = False) -> Packer:
        """Returns a `Packer` that splits long texts into windows, or truncates them."""
        if self.max_length is None:
            return Packer(self.tokenizer, DEFAULT_WINDOW_LENGTH, truncation=False)
        return Packer(self.tokenizer, self.max_length, truncation)

    def build_weights(self) -> None:
        """Builds every layer by calling the model on an empty text."""
        self.build_from_inputs(self.inputs([""]))

    def set_embedding(self, embedding: TokenEmbedding) -> None:
        """Copies an embedding layer into the network. Call this before `compile`.

        Args:
            embedding: A layer such as `WordVectors.to_embedding` returns. Its weights and its
                `trainable` flag are copied. A tied head shares the weights.

        Raises:
            ValueError: If the network has no token embedding, or the shapes differ.
        """
        target = getattr(self.network, "embedding", None)
        if target is None:
            raise ValueError(f"a {type(self.network).__name__} has no token embedding")
        expected_shape = tuple(target.embeddings.shape)
        actual_shape = tuple(embedding.embeddings.shape)
        if expected_shape != actual_shape:
            raise ValueError(
                f"`embedding` must have shape {expected_shape}, tokens by width. "
                f"Received: shape={actual_shape}"
            )
        target.embeddings.assign(embedding.embeddings)
        target.trainable = embedding.trainable

    def copy_network(self) -> Network:
        """Returns an independent copy of the network and its weights, for another task to train."""
        with skip_initialization():
            copy: Network = type(self.network).from_config(self.network.get_config())
            copy.set_vocabulary_size(self.tokenizer.vocabulary_size)
            copy.encode(**standardize_inputs(self.inputs([""])))
        source_weights = get_named_weights(self.network)
        for name, weight in get_named_weights(copy).items():
            weight.assign(source_weights[name])
        copy.is_pretrained = True
        return copy

    # ---- Tensors ----

    def inputs(self, texts: Iterable[Text], truncation: bool = False) -> Inputs:
        """Encodes texts as one padded batch, on which the model can be called.

        Args:
            texts: Strings, or pairs of strings.
            truncation: Whether to truncate texts to `max_length` tokens.

        Returns:
            A dictionary of arrays: `ids`, `padding_mask` and `segments`.

        Raises:
            ValueError: If a text is too long for the network and `truncation` is false.
        """
        packer = Packer(self.tokenizer, self.max_length if truncation else None, truncation)
        inputs = collate_windows(packer.encode(texts))
        self.network.check_length(inputs["ids"].shape[1])
        return inputs

    def encode(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns hidden states `[batch, time, width]` for a batch of `inputs` or unpadded ids."""
        inputs = standardize_inputs(inputs)
        arguments = inputs["ids"], inputs["padding_mask"], inputs["segments"]
        return self.network.encode(*arguments, training=training)

    def encode_pooled(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns `[batch, width]`: the output of `encode`, reduced by `pooling`."""
        hidden = self.encode(inputs, training)
        padding_mask = standardize_inputs(inputs)["padding_mask"]
        return pool_hidden_states(hidden, padding_mask, self.pooling, self.network.get_pooler())

    def compute_text_embeddings(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns `[batch, width]`: `encode_pooled` in float32, with `normalize` applied."""
        vectors = ops.cast(self.encode_pooled(inputs), "float32")
        return ops.normalize(vectors) if self.normalize else vectors

    def finalize_embeddings(self, vectors: Tensor) -> Tensor:
        """Applies `normalize` and `truncate_dim` to embeddings already averaged over windows."""
        vectors = keras.utils.normalize(vectors) if self.normalize else vectors
        return vectors[:, : self.truncate_dim]

    # ---- Text ----

    def embed(self, texts: Iterable[Text], truncation: bool = False) -> Floats:
        """Computes one embedding for each text.

        Args:
            texts: Strings, or pairs of strings.
            truncation: Whether to truncate a text longer than `max_length`, as transformers and
                sentence-transformers do. By default, the embeddings of its windows are averaged.

        Returns:
            An array `[texts, width]`.
        """
        vectors = self.map_texts(self.compute_text_embeddings, texts, truncation)
        return np.asarray(self.finalize_embeddings(vectors))

    def embed_tokens(
        self, texts: Iterable[str | Sequence[str]], truncation: bool = False
    ) -> list[Floats]:
        """Computes a contextual embedding for each token, excluding added special tokens.

        Args:
            texts: Strings. With a `SpellingTokenizer`, a text may also be a list of words.
            truncation: Whether to drop the tokens past `max_length`.

        Returns:
            An array `[tokens, width]` for each text.

        Raises:
            TypeError: If a text is not a string and the tokenizer is not a `SpellingTokenizer`.
        """
        texts, tokenizer = list(validate_text_list(texts)), self.tokenizer
        packer = self.create_packer(truncation)
        windows: list[EncodedWindow] = []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                ids = tokenizer.encode_for_encoder(text)
            elif isinstance(tokenizer, SpellingTokenizer):
                ids = tokenizer.encode_characters(text)
            else:
                raise TypeError(f"text {index} must be a string, not {type(text).__name__}")
            windows += packer.pack(index, ids)
        return self.map_tokens(self.encode, windows)

    def map_texts(self, method: TensorMethod, texts: Iterable[Text], truncation: bool) -> Floats:
        """Applies `method` to the windows of each text, and averages them weighted by token count.

        Args:
            method: Maps a batch to `[batch, width]`. See `run_traced`.
            texts: Strings, or pairs of strings.
            truncation: Whether to truncate texts to `max_length` tokens.

        Returns:
            An array `[texts, width]`.
        """
        windows = self.create_packer(truncation).encode(texts)
        if not windows:
            return self.map_texts(method, [""], truncation)[:0]
        vectors = np.stack(self._map_windows(method, windows))
        text_indices = np.array([window.text_index for window in windows])
        weights = np.array([[window.weight] for window in windows], np.float32)
        start_offsets = np.flatnonzero(np.diff(text_indices, prepend=-1))
        normalized_weights = weights / np.add.reduceat(weights, start_offsets)[text_indices]
        return np.add.reduceat(vectors * normalized_weights, start_offsets)

    def map_tokens(self, method: TensorMethod, rows: Sequence[EncodedWindow]) -> list[Any]:
        """Applies `method` to windows, and concatenates the per-token results of each text.

        Args:
            method: Maps a batch to `[batch, time, ...]`. See `run_traced`.
            rows: The windows from `create_packer`, in text order.

        Returns:
            An array `[tokens, ...]` for each text, excluding added special tokens.
        """
        chunks: list[list[Any]] = [[] for _ in range(rows[-1].text_index + 1 if rows else 0)]
        for window, results in zip(rows, self._map_windows(method, rows), strict=True):
            start = window.owned_tokens.start + window.position_offset
            stop = window.owned_tokens.stop + window.position_offset
            chunks[window.text_index].append(results[start:stop])
        return list(map(np.concatenate, chunks))

    def _map_windows(self, method: TensorMethod, windows: Sequence[EncodedWindow]) -> list[Any]:
        return map_batches(
            lambda batch: self.run_traced(method, collate_windows(batch)),
            windows,
            [len(window.ids) for window in windows],
            self.get_batch_limits(BatchLimits(ENCODER_BATCH_TOKENS, ENCODER_BATCH_TOKENS)),
        )


def standardize_inputs(inputs: Any) -> dict[str, Tensor]:
    """Returns `inputs` as a dictionary, by default with no padding and a single segment."""
    tensors = inputs if isinstance(inputs, dict) else {"ids": inputs}
    shape = ops.shape(tensors["ids"])[:2]
    return {
        "ids": ops.cast(tensors["ids"], "int32"),
        "padding_mask": ops.cast(tensors.get("padding_mask", ops.ones(shape)), "bool"),
        "segments": ops.cast(tensors.get("segments", ops.zeros(shape)), "int32"),
    }
