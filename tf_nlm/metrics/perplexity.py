"""Perplexity, for any scorer that assigns a probability to each token of a stream."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.data.lines import Lines
from tf_nlm.data.spool import SpooledLines
from tf_nlm.data.stream import TokenStream, count_ids
from tf_nlm.text.chunking import split_long_line
from tf_nlm.text.subword_tokenizer import SubwordTokenizer
from tf_nlm.text.tokenizer import Tokenizer, iterate_counted_lines

LogProbs = NDArray[np.float32]


@dataclass(frozen=True)
class Evaluation:
    """A perplexity, its token count, and the count of out-of-vocabulary tokens."""

    perplexity: float
    tokens: int
    oov: int


@dataclass(frozen=True)
class SubwordEvaluation(Evaluation):
    """Adds the perplexity per word, which is comparable between tokenizers.

    `words` counts the whitespace-separated words and the line ends.
    """

    word_perplexity: float
    words: int


def compute_perplexity(loss: float, count: int) -> float:
    return math.inf if loss / count > 700 else math.exp(loss / count)


class PerplexityScorer:
    """The base class of the wrappers in `tf_nlm.evaluation`."""

    tokenizer: Tokenizer

    def log_probs(self, stream: Ids) -> LogProbs:
        """Returns the natural-log probability of each id in `stream`, given the preceding ids."""
        raise NotImplementedError

    def compute_total_loss(self, stream: TokenStream) -> float:
        """Returns the negative sum of `log_probs(stream)`."""
        return -float(self.log_probs(stream[:]).sum(dtype=np.float64))

    def perplexity(self, lines: Iterable[str]) -> float:
        """Returns exp(total loss / token count) of `lines`, with unknown words as `<unk>`."""
        return self.measure(lines).perplexity

    def measure(self, lines: Iterable[str]) -> Evaluation:
        """Returns `perplexity` with its counts. Line ends are tokens; blank lines are skipped."""
        return measure_perplexity(self.tokenizer, self.compute_total_loss, lines)


def measure_perplexity(
    tokenizer: Tokenizer, compute_total_loss: Callable[[TokenStream], float], lines: Iterable[str]
) -> Evaluation:
    is_subword = isinstance(tokenizer, SubwordTokenizer)
    if is_subword and not isinstance(lines, Lines):  # They are read twice.
        lines = SpooledLines(iterate_counted_lines(lines))
    stream = tokenizer.spool(lines)
    loss = compute_total_loss(stream)
    id_counts = count_ids(stream, tokenizer.vocabulary_size)
    oov_count = 0 if tokenizer.unk_id is None else int(id_counts[tokenizer.unk_id])
    token_scores = compute_perplexity(loss, len(stream)), len(stream), oov_count
    if not is_subword:
        return Evaluation(*token_scores)
    word_count = sum(len(chunk.split()) for line in lines for chunk in split_long_line(line))
    word_count += int(id_counts[tokenizer.line_end_id])
    return SubwordEvaluation(*token_scores, compute_perplexity(loss, word_count), word_count)
