"""The neural cache."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from keras import ops

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import check_positive
from tf_nlm.evaluation.interpolation import fit_mixture_weights, mix_log_probs
from tf_nlm.metrics.perplexity import LogProbs, PerplexityScorer
from tf_nlm.tasks import LanguageModel

INVERSE_TEMPERATURES = (0.0, 3.0, 4.5, 6.0, 8.0, 11.0, 15.0, 20.0, 30.0)
"""The inverse temperatures that `fit` tries. At 0 the cache is a unigram model of recent words."""
QUERY_BATCH_SIZE = 256


class NeuralCache(PerplexityScorer):
    """Grave et al. (2017), "Improving Neural Language Models with a Continuous Cache".

    Each recent word gets a probability from the similarity of the hidden state before it to the
    current one. It uses cosine similarity, not the paper's dot product, so that one scale suits
    all networks.

    Args:
        model: A neural language model. An n-gram model has no hidden state.
        size: The number of recent words in the cache.
        sharpness: The inverse temperature of the softmax over the similarities, in [0, 40].
        weight: The cache's interpolation weight, in [0, 1].

    Raises:
        ValueError: If `model` has no hidden states, or an argument is out of range.
    """

    def __init__(
        self, model: LanguageModel, size: int = 2000, sharpness: float = 8.0, weight: float = 0.1
    ) -> None:
        check_positive(size=size)
        if not isinstance(model, LanguageModel) or not model.network.has_hidden_states:
            raise ValueError("a neural cache needs the hidden states of a neural language model")
        if not (0 <= weight <= 1 and 0 <= sharpness <= 40):  # Above 40, float32 underflows.
            raise ValueError(
                "weight must lie in [0, 1] and sharpness in [0, 40]. "
                f"Received: weight={weight}, sharpness={sharpness}"
            )
        self.model = model
        self.tokenizer = model.tokenizer
        self.size = size
        self.sharpness = sharpness
        self.weight = weight

    def fit(self, lines: Iterable[str]) -> Self:
        """Sets `sharpness` and `weight` to minimize the perplexity of validation text.

        Args:
            lines: The validation text.

        Returns:
            This object.
        """
        model_log_probs, *cache_log_probs = self._compute_component_log_probs(
            self.tokenizer.encode_stream(lines), INVERSE_TEMPERATURES
        )
        pairs = [np.stack([model_log_probs, cache]) for cache in cache_log_probs]
        weights = [fit_mixture_weights(pair) for pair in pairs]
        best_index = np.argmax(
            [log_probs.sum() for log_probs in map(mix_log_probs, pairs, weights)]
        )
        self.sharpness = INVERSE_TEMPERATURES[best_index]
        self.weight = float(weights[best_index][1])
        return self

    def log_probs(self, stream: Ids) -> LogProbs:
        weights = np.array([1 - self.weight, self.weight])
        return mix_log_probs(self._compute_component_log_probs(stream, [self.sharpness]), weights)

    def _compute_component_log_probs(
        self, stream: Ids, inverse_temperatures: Sequence[float]
    ) -> LogProbs:
        """Returns the model's log probabilities, then one row for each inverse temperature."""
        results = np.empty((1 + len(inverse_temperatures), len(stream)), np.float32)
        keys, start = None, 0
        for losses, hidden in self.model.runner.compute_stream_losses(stream):
            new_keys = ops.normalize(ops.cast(hidden[0], "float32"))
            keys = new_keys if keys is None else ops.concatenate([keys[-self.size :], new_keys])
            end = start + len(new_keys)
            results[0, start:end] = -ops.convert_to_numpy(losses[0])
            vectors = ops.convert_to_numpy(keys)
            words = stream[end - len(keys) : end]
            results[1:, start:end] = self._query_cache(
                vectors, words, len(new_keys), inverse_temperatures
            )
            start = end
        results[1:, 0] = results[0, 0]  # The cache is empty at the first token.
        return results

    def _query_cache(
        self, keys: LogProbs, words: Ids, query_count: int, inverse_temperatures: Sequence[float]
    ) -> LogProbs:
        """Returns the cache's log probabilities of the last `query_count` words."""
        results = []
        for start in range(len(keys) - query_count, len(keys), QUERY_BATCH_SIZE):
            end = min(start + QUERY_BATCH_SIZE, len(keys))
            cache_start = max(0, start - self.size)
            ages = np.arange(start, end)[:, None] - np.arange(cache_start, end)
            is_cached = (ages > 0) & (ages <= self.size)
            is_match = is_cached & (words[start:end, None] == words[cache_start:end])
            cosines = keys[start:end] @ keys[cache_start:end].T
            weights = (np.exp(scale * cosines) for scale in inverse_temperatures)
            with np.errstate(divide="ignore", invalid="ignore"):
                results.append(
                    np.log([np.vecdot(w, is_match) / np.vecdot(w, is_cached) for w in weights])
                )
        return np.concatenate(results, axis=1)
