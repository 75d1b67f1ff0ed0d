"""The score by which training selects its best epoch."""

from typing import NamedTuple


class Monitor(NamedTuple):
    """Declares a task's validation score.

    Args:
        name: `"loss"`, or a field of the result of the task's `measure`.
        history_key: The manifest stores each epoch's score as `valid_` and this key.
        greater_is_better: Whether the best epoch has the highest score.
    """

    name: str
    history_key: str
    greater_is_better: bool

    def find_best_index(self, scores: list[float]) -> int:
        """Returns the index of the first best score."""
        return scores.index(max(scores) if self.greater_is_better else min(scores))


LOSS = Monitor("loss", "losses", greater_is_better=False)
PERPLEXITY = Monitor("perplexity", "perplexities", greater_is_better=False)
