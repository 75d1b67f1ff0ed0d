"""word2vec: Mikolov et al. (2013), "Efficient Estimation of Word Representations"."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from tf_nlm.common.types import Floats, Ids
from tf_nlm.vectors import trainer_base
from tf_nlm.vectors.corpus import CorpusInput, EncodedCorpus, LineNumbers, read_corpus
from tf_nlm.vectors.resuming import EpochCheckpoint, TrainerState
from tf_nlm.vectors.word_vectors import WordVectors

MIN_LEARNING_RATE_RATIO = 1e-4


def word2vec(
    corpus: CorpusInput | EncodedCorpus,
    width: int = 100,
    epochs: int = 5,
    *,
    cbow: bool = False,
    hierarchical: bool = False,
    window: int = 5,
    negatives: int = 5,
    sample: float = 1e-3,
    min_count: int = 5,
    vocabulary_size: int = 10_000_000,
    conventions: str = "natural",
    learning_rate: float | None = None,
    seed: int = 0,
    threads: int = 0,
    quiet: bool = False,
    checkpoint: EpochCheckpoint | None = None,
) -> WordVectors:
    """Trains a vector for each word, by predicting words from their context.

    Args:
        corpus: A text file's path, or any iterable of lines or of lists of words. It is read once.
        width: The size of a vector.
        epochs: The number of passes over the corpus.
        cbow: Whether the mean of the context predicts a word. In skip-gram, each context word does.
        hierarchical: Whether to use a hierarchical softmax instead of negative sampling.
        window: The maximum context size on each side. Windows shrink at random and stay in a line.
        negatives: The number of negative samples per window.
        sample: The relative frequency above which words are subsampled; 0 disables subsampling.
        min_count: The minimum count of a vocabulary word.
        vocabulary_size: The maximum number of words. The most frequent are kept.
        conventions: The pre-tokenization rules, as in `tf_nlm.text.WordTokenizer`.
        learning_rate: The initial rate, which decays to nearly 0. Default: 0.025, or 0.05 for CBOW.
        seed: The random seed. Training is deterministic with `threads=1`.
        threads: The maximum number of kernel threads, or 0 for all.
        quiet: Whether to disable the progress bar.
        checkpoint: Where `tf_nlm.training.train` stores the state after each epoch.

    Returns:
        The input vectors, most frequent word first.

    Raises:
        ValueError: If an argument is out of range, the corpus is too small, or training diverges.
    """
    if learning_rate is None:
        learning_rate = 0.05 if cbow else 0.025
    trainer_base.check_limits(
        width=width, epochs=epochs, window=window, negatives=negatives, seed=seed
    )
    trainer_base.check_limits(min_count=min_count, vocabulary_size=vocabulary_size, threads=threads)
    trainer_base.check_positive_finite(learning_rate=learning_rate, sample=sample or 1)
    rng = np.random.default_rng(seed)
    encoded_corpus = read_corpus(corpus, conventions, min_count, vocabulary_size)
    with trainer_base.use_cpu_device():
        from tf_nlm.layers.approximate_softmax import HierarchicalSoftmax, NegativeSampling
        from tf_nlm.ops.word_vectors import create_word2vec_step

        inputs = trainer_base.create_random_table(len(encoded_corpus.words), width, rng)
        head = (
            HierarchicalSoftmax(encoded_corpus.counts, dtype="float32")
            if hierarchical
            else NegativeSampling(encoded_corpus.counts, negatives, seed, dtype="float32")
        )
        head.build(inputs.shape)
        train_step = create_word2vec_step(inputs, head.table.value, cbow, threads)
        state = TrainerState([inputs, *head.variables], rng, checkpoint)
        start_epoch = state.restore()
        word_count = int(encoded_corpus.counts.sum())
        total, offset = epochs * word_count, start_epoch * word_count
        has_pairs = start_epoch > 0
        progress_bar = tqdm(
            total=total, initial=offset, unit="word", unit_scale=True, disable=quiet or None
        )
        with progress_bar:
            for epoch in range(start_epoch, epochs):
                examples = _iterate_examples(encoded_corpus, sample, window, head, rng)
                for chunk_size, words, starts, stops, targets in trainer_base.prefetch(examples):
                    offsets = np.linspace(offset, offset + chunk_size, len(words), dtype=np.float32)
                    rates = learning_rate * np.maximum(1 - offsets / total, MIN_LEARNING_RATE_RATIO)
                    train_step(words, starts, stops, targets, rates)
                    has_pairs = has_pairs or bool((stops - starts > 1).any())
                    offset += chunk_size
                    progress_bar.update(chunk_size)
                if has_pairs:
                    state.save(epoch + 1)
        if not has_pairs:
            raise ValueError(trainer_base.NO_PAIRS_MESSAGE)
        return WordVectors(
            encoded_corpus.words, trainer_base.get_trained_vectors(inputs, width), copy=False
        )


def _iterate_examples(
    corpus: EncodedCorpus, sample: float, window: int, head: Any, rng: np.random.Generator
) -> Iterator[tuple[int, Ids, Ids, Ids, Any]]:
    """Yields the word count of each chunk before subsampling, and its training examples."""
    keep_probabilities = compute_keep_probabilities(corpus.counts, sample)
    for ids, line_numbers in corpus.iterate_chunks():
        kept_indices = np.flatnonzero(rng.random(len(ids), np.float32) < keep_probabilities[ids])
        words = ids[kept_indices]
        with trainer_base.use_cpu_device():
            targets = head.decisions(words)
        yield len(ids), words, *sample_windows(line_numbers[kept_indices], window, rng), targets


def compute_keep_probabilities(counts: NDArray[np.int64], sample: float) -> Floats:
    """Uses the original program's formula, which drops slightly fewer words than the paper's."""
    threshold_ratios = (sample or 1) * counts.sum() / counts
    return np.asarray(np.minimum(np.sqrt(threshold_ratios) + threshold_ratios, 1), np.float32)


def sample_windows(
    line_numbers: LineNumbers, window: int, rng: np.random.Generator
) -> tuple[Ids, Ids]:
    """Returns the start and stop index of each word's window, within the word's line.

    The radius is uniform from 1 to `window`, which gives nearer words a higher weight.
    """
    indices = np.arange(len(line_numbers), dtype=np.int32)
    radii = rng.integers(1, window + 1, len(line_numbers), np.int32)
    lengths = np.bincount(line_numbers - line_numbers[:1]).astype(np.int32)
    line_stops = np.cumsum(lengths, dtype=np.int32)
    return (
        np.maximum(indices - radii, np.repeat(line_stops - lengths, lengths)),
        np.minimum(indices + radii + 1, np.repeat(line_stops, lengths)),
    )
