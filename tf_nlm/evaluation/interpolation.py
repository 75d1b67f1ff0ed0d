"""The weighted mean of several models' probabilities."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.metrics.perplexity import LogProbs, PerplexityScorer
from tf_nlm.tasks import LanguageModel

MAX_ITERATIONS = 500
CONVERGENCE_TOLERANCE = 1e-6


class Interpolation(PerplexityScorer):
    """Linearly interpolates language models, neural caches and dynamic evaluations.

    Args:
        models: Scorers with the same vocabulary, in any id order. The first tokenizes the text.
        weights: One non-negative weight per model, normalized to sum to 1. Uniform by default.

    Raises:
        ValueError: If `models` is empty, the vocabularies differ, or `weights` is invalid.
    """

    def __init__(
        self,
        models: Sequence[PerplexityScorer | LanguageModel],
        weights: Sequence[float] | None = None,
    ) -> None:
        if not models:
            raise ValueError("an interpolation needs at least one model")
        self.models = list(models)
        self.tokenizer = models[0].tokenizer
        values = np.ones(len(models)) if weights is None else np.asarray(weights, float)
        if values.shape != (len(models),) or not (values.min() >= 0 and 0 < values.sum() < np.inf):
            raise ValueError(
                f"weights must be {len(models)} numbers of at least 0, not all 0. "
                f"Received: weights={weights!r}"
            )
        self.weights = values / values.sum()
        self._id_maps = [self._create_id_map(model) for model in models]

    def fit(self, lines: Iterable[str]) -> Self:
        """Sets `weights` to minimize the perplexity of validation text.

        Args:
            lines: The validation text.

        Returns:
            This object.
        """
        self.weights = fit_mixture_weights(
            self._compute_model_log_probs(self.tokenizer.encode_stream(lines))
        )
        return self

    def log_probs(self, stream: Ids) -> LogProbs:
        return mix_log_probs(self._compute_model_log_probs(stream), self.weights)

    def _compute_model_log_probs(self, stream: Ids) -> LogProbs:
        pairs = zip(self.models, self._id_maps, strict=True)
        return np.stack([model.log_probs(id_map[stream]) for model, id_map in pairs])

    def _create_id_map(self, model: PerplexityScorer | LanguageModel) -> Ids:
        word_to_id = {word: index for index, word in enumerate(model.tokenizer.vocabulary)}
        if differing := word_to_id.keys() ^ self.tokenizer.vocabulary:
            raise ValueError(
                f"models must share a vocabulary to be mixed, but {len(differing)} words, such as "
                f"{min(differing)!r}, are in only one"
            )
        return np.array([word_to_id[word] for word in self.tokenizer.vocabulary], np.int32)


def mix_log_probs(log_probs: LogProbs, weights: NDArray[Any]) -> LogProbs:
    """Reduces `[models, tokens]` to the mixture's log probabilities, `[tokens]`."""
    with np.errstate(divide="ignore"):
        result: LogProbs = np.logaddexp.reduce(log_probs + np.log(weights)[:, None])
    return result.astype(np.float32)


def fit_mixture_weights(log_probs: LogProbs) -> NDArray[np.float64]:
    """Runs expectation maximization: each weight becomes its model's mean posterior."""
    max_log_probs = log_probs.max(axis=0)
    # The weights do not affect a token that has probability 0 under every model.
    is_possible = max_log_probs > -np.inf
    probs = np.exp(log_probs[:, is_possible] - max_log_probs[is_possible], dtype=np.float64)
    weights = np.full(len(probs), 1 / len(probs))
    for _ in range(MAX_ITERATIONS if is_possible.any() else 0):
        previous_weights = weights
        weights = weights * (probs @ (1 / (weights @ probs))) / probs.shape[1]
        if np.abs(weights - previous_weights).max() < CONVERGENCE_TOLERANCE:
            break
    return weights
