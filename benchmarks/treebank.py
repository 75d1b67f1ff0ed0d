"""Re-evaluates the bundled Penn Treebank models: `python -m benchmarks.treebank [ENTRY ...]`.

Caches and mixtures are fitted on the validation split. The test split is only scored.
"""

import functools
import sys
from typing import Any

import tf_nlm
from benchmarks.measure import Rows, print_table
from tf_nlm.common.types import Ids
from tf_nlm.evaluation import DynamicEvaluation, Interpolation, NeuralCache
from tf_nlm.metrics.perplexity import LogProbs, PerplexityScorer

DYNAMIC_ENTRY = "awd-lstm-ptb"
"""The only entry with dynamic evaluation, which takes minutes."""


class CachingScorer(PerplexityScorer):
    """Caches the log probabilities of each stream, which several columns share."""

    def __init__(self, scorer: PerplexityScorer | tf_nlm.tasks.LanguageModel) -> None:
        self.tokenizer = scorer.tokenizer
        self._scorer = scorer
        self._cache: dict[bytes, LogProbs] = {}

    def log_probs(self, stream: Ids) -> LogProbs:
        if stream.tobytes() not in self._cache:
            self._cache[stream.tobytes()] = self._scorer.log_probs(stream)
        return self._cache[stream.tobytes()]


def measure_perplexities(names: list[str]) -> Rows:
    train, valid, test = map(functools.partial(tf_nlm.data.load, "ptb"), ("train", "valid", "test"))
    ngram_scorer = CachingScorer(tf_nlm.zoo.load("ngram-ptb"))
    for name in names:
        lm = tf_nlm.zoo.load(name)
        scorers: dict[str, Any] = dict.fromkeys(["cache", "cache and KN5", "dynamic"])
        if lm.trainable_weights:
            cache = scorers["cache"] = CachingScorer(NeuralCache(lm).fit(valid))
            scorers["cache and KN5"] = Interpolation([cache, ngram_scorer]).fit(valid)
        if name == DYNAMIC_ENTRY:
            scorers["dynamic"] = DynamicEvaluation(lm, train)
        yield {
            "entry": f"`{name}`",
            "parameters": f"{lm.count_params() / 1e6:.1f}M",
            "validation": lm.perplexity(valid),
            "test": lm.perplexity(test),
            **{f"with {k}": v.perplexity(test) if v else "" for k, v in scorers.items()},
        }


if __name__ == "__main__":
    entries = sorted(
        sys.argv[1:] or tf_nlm.zoo.list("*-ptb"),
        key=lambda name: -tf_nlm.zoo.info(name).scores["valid"]["perplexity"],
    )
    print_table(
        "Perplexity; the last three columns are on the test split", measure_perplexities(entries)
    )
