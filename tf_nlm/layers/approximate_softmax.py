"""Heads that replace the softmax with a few binary classifications per word, as in word2vec.

Mikolov et al. (2013), "Distributed Representations of Words and Phrases and their
Compositionality". A binary target is one integer: `2 * output_row + binary_label`.
"""

import heapq
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike, NDArray

from tf_nlm.common.types import IGNORE, Ids
from tf_nlm.common.validation import check_positive
from tf_nlm.ops.binary_targets import NO_TARGET, compute_binary_target_losses
from tf_nlm.ops.tensors import Tensor

NOISE_POWER = 0.75


class BinaryTargetHead(keras.layers.Layer):
    """Base class of the approximate softmax heads. `counts` holds each word's frequency."""

    def __init__(self, counts: ArrayLike, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.counts = np.asarray(counts, np.float64)
        if self.counts.ndim != 1 or len(self.counts) < 2:
            raise ValueError(
                f"`counts` must be 1-D with at least 2 entries. Received: shape={self.counts.shape}"
            )
        if not (np.isfinite(self.counts) & (self.counts >= 0)).all() or not self.counts.any():
            raise ValueError(
                "`counts` must be finite, non-negative and not all 0. "
                f"Received: min={self.counts.min()}, max={self.counts.max()}"
            )
        self.table_rows = len(self.counts)
        self.supports_masking = True

    def build(self, hidden_shape: Sequence[int | None]) -> None:
        self.table = self.add_weight(
            shape=(self.table_rows, hidden_shape[-1]),
            initializer="zeros",
            name="output_embeddings",
            autocast=False,
        )

    def decisions(self, labels: Tensor) -> Tensor:
        """Returns the binary targets `[..., targets]` of `labels`, padded with -1."""
        raise NotImplementedError

    def loss(self, labels: Tensor, hidden: Tensor) -> Tensor:
        """Computes the loss of each label.

        Args:
            labels: Word ids `[...]`. A label of -100 has zero loss.
            hidden: Hidden states `[..., width]`.

        Returns:
            The losses, in the shape of `labels`.
        """
        labels = ops.cast(labels, "int32")
        if not self.built:
            self.build(hidden.shape)
        # `take` wraps negative ids around. Mapping them out of range makes them raise an error.
        word_ids = ops.where(labels == IGNORE, 0, ops.where(labels < 0, len(self.counts), labels))
        targets = ops.where((labels == IGNORE)[..., None], NO_TARGET, self.decisions(word_ids))
        # The reshape makes the gradient dense, so its norm is correct when a row repeats.
        rows = ops.take(ops.reshape(self.table, self.table.shape), targets // 2, axis=0)
        return compute_binary_target_losses(ops.cast(hidden, rows.dtype), rows, targets)

    def compute_output_shape(self, hidden_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*hidden_shape[:-1], len(self.counts))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "counts": self.counts.tolist()}

    def _compute_scores(self, hidden: Tensor) -> Tensor:
        return ops.matmul(ops.cast(hidden, self.table.dtype), ops.transpose(self.table))


@keras.saving.register_keras_serializable("tf_nlm")
class NegativeSampling(BinaryTargetHead):
    """Discriminates each word from sampled noise words.

    Calling the layer returns a score per word. The scores rank words but are not normalized.

    Args:
        counts: The frequency of each word. Noise is sampled in proportion to `counts ** 0.75`.
        negatives: The number of noise words per label.
        seed: The random seed for noise sampling.

    Raises:
        ValueError: If `counts` is not a list of at least 2 frequencies, or `negatives` is below 1.
    """

    def __init__(
        self, counts: ArrayLike, negatives: int = 5, seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(counts, **kwargs)
        check_positive(negatives=negatives)
        self.negatives = negatives
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._own_shares, self._aliases = create_alias_tables(self.counts**NOISE_POWER)

    def call(self, hidden: Tensor) -> Tensor:
        return self._compute_scores(hidden)

    def decisions(self, labels: Tensor) -> Tensor:
        shape, seed = (*ops.shape(labels), self.negatives), self.seed_generator
        slots = keras.random.randint(shape, 0, len(self.counts), seed=seed)
        is_accepted = keras.random.uniform(shape, seed=seed) < ops.take(
            self._own_shares, slots, axis=0
        )
        noise = ops.where(is_accepted, slots, ops.take(self._aliases, slots, axis=0))
        labels = labels[..., None]
        return ops.concatenate(
            [2 * labels + 1, ops.where(noise == labels, NO_TARGET, 2 * noise)], axis=-1
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "negatives": self.negatives, "seed": self.seed}


@keras.saving.register_keras_serializable("tf_nlm")
class HierarchicalSoftmax(BinaryTargetHead):
    """Predicts a word as a path in a Huffman tree, in which frequent words are near the root.

    `loss` is the exact negative log probability, at a cost logarithmic in the vocabulary size.
    Calling the layer returns the log probability of every word, at full cost.

    Args:
        counts: The frequency of each word.

    Raises:
        ValueError: If `counts` is not a list of at least 2 frequencies.

    >>> head = HierarchicalSoftmax(counts=[6, 2, 1, 1])
    >>> ops.exp(head(ops.ones((1, 8)))).numpy().round(3).tolist()
    [[0.5, 0.25, 0.125, 0.125]]
    """

    def __init__(self, counts: ArrayLike, **kwargs: Any) -> None:
        super().__init__(counts, **kwargs)
        self.table_rows = len(self.counts) - 1
        self._paths = compute_huffman_paths(self.counts)

    def call(self, hidden: Tensor) -> Tensor:
        scores = self._compute_scores(hidden)
        # Indexed by binary target. The last entry, which the padding -1 selects, is log(1).
        log_probs = ops.log_sigmoid(ops.stack([-scores, scores], axis=-1))
        log_probs = ops.reshape(log_probs, (*ops.shape(scores)[:-1], 2 * self.table_rows))
        log_probs = ops.concatenate([log_probs, ops.zeros_like(log_probs[..., :1])], axis=-1)
        return sum(ops.take(log_probs, level, axis=-1) for level in self._paths.T)

    def decisions(self, labels: Tensor) -> Tensor:
        return ops.take(self._paths, labels, axis=0)


def create_alias_tables(weights: NDArray[np.float64]) -> tuple[NDArray[np.float32], Ids]:
    """Returns the acceptance probabilities and aliases of Walker's constant-time sampling."""
    probabilities = (weights * len(weights) / weights.sum()).tolist()
    aliases = list(range(len(probabilities)))
    underfull = [slot for slot, probability in enumerate(probabilities) if probability < 1]
    overfull = [slot for slot, probability in enumerate(probabilities) if probability >= 1]
    while underfull and overfull:
        slot = underfull.pop()
        aliases[slot] = alias = overfull[-1]
        probabilities[alias] -= 1 - probabilities[slot]
        if probabilities[alias] < 1:
            underfull.append(overfull.pop())
    return np.array(probabilities, np.float32), np.array(aliases, np.int32)


def compute_huffman_paths(counts: NDArray[np.float64]) -> Ids:
    """Returns the binary targets `[words, depth]` on the path from each word up to the root."""
    word_count = len(counts)
    # Words are the first nodes. Ties go to the oldest node, which minimizes the tree's depth.
    heap = sorted((count, node) for node, count in enumerate(counts.tolist()))
    edge_targets = [NO_TARGET] * (2 * word_count - 1)
    for row in range(word_count - 1):
        left = heapq.heappop(heap)
        right = heapq.heapreplace(heap, (left[0] + heap[0][0], word_count + row))
        edge_targets[left[1]], edge_targets[right[1]] = 2 * row, 2 * row + 1
    parent_targets = np.array(edge_targets, np.int32)
    levels = [parent_targets[:word_count]]
    while (levels[-1] != NO_TARGET).any():
        levels.append(
            np.where(levels[-1] < 0, NO_TARGET, parent_targets[word_count + levels[-1] // 2])
        )
    return np.stack(levels[:-1], axis=1)
