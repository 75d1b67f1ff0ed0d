"""The count-based language model."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_choice, check_positive
from tf_nlm.data.stream import TokenStream
from tf_nlm.layers.sliding_state import update_sliding_state
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.models.kneser_ney import NGramTable, estimate_tables
from tf_nlm.ops.cross_entropy import compute_token_weights
from tf_nlm.ops.tensors import Tensor

UNSEEN = -1
"""The row of an n-gram that is in no table. It indexes the sentinel row that ends each table."""
MAX_TOKEN_COUNT = 200_000_000
SENTINEL_KEY = np.iinfo(np.int64).max


@keras.saving.register_keras_serializable("tf_nlm")
class NGram(CausalNetwork):
    """Predicts a word from n-gram counts, given the previous `order - 1` words of its sentence.

    `LanguageModel.adapt` estimates the model in one pass. Until then the distribution is uniform.
    Instead of a hidden state, the call returns the table row of each context, shortest first.

    Args:
        order: The length of the longest n-gram.
        smoothing: `"kneser_ney"` (interpolated, modified) or `"none"` for maximum likelihood, which
            assigns probability 0 to a word that never followed a known context.
        sizes: The number of n-grams of each order in an estimated model. Set when it is saved.

    Raises:
        ValueError: If `smoothing` is unknown, or `sizes` is neither empty nor of length `order`.

    >>> import tf_nlm
    >>> lines = ["the cat sat", "the cat sat", "the dog sat", "a cat ran"]
    >>> lm = tf_nlm.tasks.LanguageModel(NGram(2, "none"), tf_nlm.text.WordTokenizer.train(lines))
    >>> lm.adapt(lines)
    >>> round(math.exp(lm.score(["the cat sat"])[0]), 3)  # 3/4 * 2/3 * 2/3 * 1
    0.333
    """

    has_hidden_states = False

    def __init__(
        self,
        order: int = 5,
        smoothing: str = "kneser_ney",
        sizes: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        check_positive(order=order)
        check_choice("smoothing", smoothing, ("kneser_ney", "none"))
        if len(sizes) not in (0, order):
            raise ValueError(
                f"`sizes` must be empty or have order={order} entries. Received: {sizes}"
            )
        super().__init__(width=order, **kwargs)
        self.order = order
        self.smoothing = smoothing
        self._stored_sizes = tuple(sizes)

    def make_vocabulary_layers(self, size: int) -> None:
        self.head = BackoffHead(size)
        self.head.tables.allocate(self._stored_sizes)

    def adapt(self, stream: TokenStream, end_id: int) -> None:
        if self.head.tables.sizes:
            raise ValueError("this n-gram model has its counts already; create a new NGram")
        if len(stream) > MAX_TOKEN_COUNT:
            raise ValueError(
                f"n-grams are counted in memory, from at most {MAX_TOKEN_COUNT:,} tokens. "
                f"Received: {len(stream):,} tokens"
            )
        smooth = self.smoothing != "none"
        tables = estimate_tables(stream[:], end_id, self.head.vocabulary_size, self.order, smooth)
        self.head.tables.fill(tables)

    def encode(self, *inputs: Any, **options: Any) -> Tensor:
        raise ValueError("an n-gram model has no hidden states to embed a text with")

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        return [ops.full((batch_size, 1, self.order), UNSEEN, "int32")]

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        # Level k holds contexts of k words, each extending a level k - 1 context of the previous
        # step. No n-gram crosses a sentence boundary, so the state needs no reset there.
        levels = [ops.zeros_like(ids, "int32")]
        for length in range(1, self.order):
            previous = ops.concatenate([state[0][..., length - 1], levels[-1]], axis=1)[:, :-1]
            levels.append(self.head.find_rows(length, levels[0] if length == 1 else previous, ids))
        contexts = ops.stack(levels, axis=-1)  # [batch, time, order]
        return contexts, [update_sliding_state(state[0], contexts, padding_mask)[1]]

    def get_config(self) -> dict[str, Any]:
        sizes = self.head.tables.sizes if self.vocabulary_size else self._stored_sizes
        config = {"order": self.order, "smoothing": self.smoothing, "sizes": list(sizes)}
        return {**super().get_config(), **config}


class NGramTables(keras.layers.Layer):
    """Holds an `NGramTable` per order. It is never built, because the sizes depend on the text."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes: tuple[int, ...] = ()
        self.levels: list[list[keras.Variable]] = []

    def allocate(self, sizes: Sequence[int]) -> None:
        self.sizes += tuple(sizes)
        for size in sizes:
            fields = zip(NGramTable._fields, ("int64", "float32", "float32"), strict=True)
            options = {"shape": (size + 1,), "initializer": "zeros", "trainable": False}
            self.levels.append(
                [
                    self.add_weight(name=name, dtype=dtype, autocast=False, **options)
                    for name, dtype in fields
                ]
            )

    def fill(self, tables: list[NGramTable]) -> None:
        """Moves `tables` into weights. Empties the list to avoid two copies of a large model."""
        while tables:
            table = tables.pop(0)
            self.allocate([len(table.keys)])
            keys, log_probs, log_backoffs = self.levels[-1]
            keys.assign(np.append(table.keys, SENTINEL_KEY))
            log_probs.assign(np.pad(table.log_probs, (0, 1)))
            log_backoffs.assign(np.pad(table.log_backoffs, (0, 1)))

    def read(self) -> list[NGramTable]:
        return [NGramTable(*(column.numpy()[:-1] for column in level)) for level in self.levels]


class BackoffHead(keras.layers.Layer):
    """The head of `NGram`. A word's probability is that in the longest context that it followed,
    times the backoff weights of all longer contexts.
    """

    def __init__(self, vocabulary_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.tables = NGramTables()

    def build(self, contexts_shape: Sequence[int | None]) -> None:
        """Does nothing: `tables` creates the weights."""

    def find_rows(self, length: int, contexts: Tensor, words: Tensor) -> Tensor:
        """Returns the rows of the n-grams of `length` that extend `contexts` by `words`."""
        if not self.tables.levels:
            return ops.full_like(contexts, UNSEEN)
        keys = self.tables.levels[length - 1][0]
        query_keys = self._get_start_key(contexts) + ops.cast(words, "int64")
        rows = ops.searchsorted(keys, query_keys)
        return ops.where(ops.take(keys, rows) == query_keys, rows, UNSEEN)

    def call(self, contexts: Tensor) -> Tensor:
        """Returns the log probability of every word, which serves as its logit."""
        flat_contexts = ops.reshape(contexts, (-1, contexts.shape[-1]))
        rows = ops.arange(ops.shape(flat_contexts)[0], dtype="int32")
        result = ops.full(
            (ops.shape(flat_contexts)[0], self.vocabulary_size), self._uniform_log_prob, "float32"
        )
        for level, (keys, log_probs, _) in enumerate(self.tables.levels):
            # The n-grams that share a context are contiguous.
            starts, ends = (
                ops.searchsorted(keys, self._get_start_key(flat_contexts[:, level] + i))
                for i in (0, 1)
            )
            row_ids = ops.repeat(rows, ends - starts)
            offsets = ends - ops.cumsum(ends - starts)
            ngram_rows = ops.take(offsets, row_ids) + ops.arange(ops.size(row_ids))
            words = ops.cast(ops.take(keys, ngram_rows) % self.vocabulary_size, "int32")
            result += self._get_log_backoffs(level, flat_contexts)[:, None]
            indices = ops.stack([row_ids, words], axis=1)
            result = ops.scatter_update(result, indices, ops.take(log_probs, ngram_rows))
        return ops.reshape(result, (*ops.shape(contexts)[:-1], self.vocabulary_size))

    def loss(
        self,
        labels: Tensor,
        contexts: Tensor,
        weights: Tensor | None = None,
        reduction: str = "mean",
        **training_options: Any,
    ) -> Tensor:
        """Like `VocabularyHead.loss`, but looks up only the probabilities of `labels`."""
        result = ops.full(ops.shape(labels), self._uniform_log_prob, "float32")
        for level, (_, log_probs, _) in enumerate(self.tables.levels):
            rows = self.find_rows(level + 1, contexts[..., level], labels)
            backed_off = result + self._get_log_backoffs(level, contexts)
            result = ops.where(rows == UNSEEN, backed_off, ops.take(log_probs, rows))
        weights = compute_token_weights(labels, weights, IGNORE, "float32")
        losses = ops.where(weights == 0, 0.0, -result * weights)
        if reduction == "none":
            return losses
        return ops.divide_no_nan(ops.sum(losses), ops.sum(weights) if reduction == "mean" else 1.0)

    @property
    def _uniform_log_prob(self) -> float:
        return -math.log(self.vocabulary_size)

    def _get_start_key(self, contexts: Tensor) -> Tensor:
        return ops.cast(contexts, "int64") * self.vocabulary_size

    def _get_log_backoffs(self, level: int, contexts: Tensor) -> Tensor:
        if level == 0:
            return ops.zeros_like(contexts[..., 0], "float32")
        return ops.take(self.tables.levels[level - 1][2], contexts[..., level])
