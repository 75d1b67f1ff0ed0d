"""GloVe: Pennington, Socher and Manning (2014), "Global Vectors for Word Representation"."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tf_nlm.common.types import Floats, Ids
from tf_nlm.vectors import trainer_base
from tf_nlm.vectors.cooccurrence import COOCCURRENCE_DTYPE, count_pairs
from tf_nlm.vectors.corpus import CorpusInput, EncodedCorpus, read_corpus
from tf_nlm.vectors.resuming import EpochCheckpoint, TrainerState
from tf_nlm.vectors.word_vectors import WordVectors

WEIGHT_EXPONENT = 0.75
INITIAL_ACCUMULATOR = 1.0
"""The initial value of AdaGrad's sums of squared gradients."""
RECORD_CHUNK_SIZE = 2**17


def glove(
    corpus: CorpusInput | EncodedCorpus,
    width: int = 100,
    epochs: int = 15,
    *,
    window: int = 10,
    max_count: float = 10.0,
    min_count: int = 5,
    vocabulary_size: int = 10_000_000,
    conventions: str = "natural",
    learning_rate: float = 0.1,
    seed: int = 0,
    threads: int = 0,
    quiet: bool = False,
    checkpoint: EpochCheckpoint | None = None,
) -> WordVectors:
    """Trains vectors whose dot products, plus two biases, predict log co-occurrence counts.

    The arguments that are not listed here are the same as for `word2vec`.

    Args:
        window: The context size on each side. A context word is weighted by 1 / distance.
        max_count: The paper's x_max: the count at which a pair's loss weight reaches 1.
        learning_rate: The learning rate of AdaGrad, which has one accumulator per vector.

    Returns:
        The sum of each word's word vector and context vector.

    Raises:
        ValueError: If an argument is out of range, the corpus is too small, or training diverges.
    """
    trainer_base.check_limits(width=width, epochs=epochs, window=window, seed=seed)
    trainer_base.check_limits(min_count=min_count, vocabulary_size=vocabulary_size, threads=threads)
    trainer_base.check_positive_finite(learning_rate=learning_rate, max_count=max_count)
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory:
        encoded_corpus = read_corpus(corpus, conventions, min_count, vocabulary_size)
        shards = count_pairs(encoded_corpus, window, Path(directory))
        word_count = len(encoded_corpus.words)
        if not any(shard.stat().st_size for shard in shards):
            raise ValueError(trainer_base.NO_PAIRS_MESSAGE)
        with trainer_base.use_cpu_device():
            import tensorflow as tf

            from tf_nlm.ops.word_vectors import create_glove_step

            # Word vectors, followed by context vectors.
            table = trainer_base.create_random_table(2 * word_count, width, rng)
            bias_and_accumulator = tf.Variable(
                np.tile(np.array([0, INITIAL_ACCUMULATOR], "float32"), (2 * word_count, 1))
            )
            train_step = create_glove_step(table, bias_and_accumulator, learning_rate, threads)
            state = TrainerState([table, bias_and_accumulator], rng, checkpoint)
            start_epoch = state.restore()
            progress_bar = tqdm(
                total=epochs, initial=start_epoch, unit="epoch", disable=quiet or None
            )
            with progress_bar:
                for epoch in range(start_epoch, epochs):
                    loss = pair_count = 0
                    examples = _iterate_examples(shards, word_count, max_count, rng)
                    for chunk in trainer_base.prefetch(examples):
                        loss = loss + train_step(*chunk).numpy().sum()
                        pair_count += len(chunk[0])
                    state.save(epoch + 1)
                    progress_bar.set_postfix_str(f"loss {loss / pair_count:.4f}", refresh=False)
                    progress_bar.update()
            vectors = trainer_base.get_trained_vectors(table, width)
    return WordVectors(
        encoded_corpus.words, vectors[:word_count] + vectors[word_count:], copy=False
    )


def _iterate_examples(
    shards: list[Path], word_count: int, max_count: float, rng: np.random.Generator
) -> Iterator[tuple[Ids, Floats, Floats]]:
    """Yields the nonzero entries of the symmetric matrix, with their targets and weights."""
    for index in rng.permutation(len(shards)):
        with shards[index].open("rb") as file:
            while len(records := np.fromfile(file, COOCCURRENCE_DTYPE, RECORD_CHUNK_SIZE)):
                low_ids, high_ids = records["words"].T
                is_mirrored = low_ids != high_ids
                # A diagonal entry counts twice: each occurrence is also the context of the other.
                counts = np.where(is_mirrored, records["count"], 2 * records["count"])
                counts = np.concatenate([counts, counts[is_mirrored]])
                words = np.concatenate([low_ids, high_ids[is_mirrored]])
                contexts = np.concatenate([high_ids, low_ids[is_mirrored]]) + word_count
                weights: Any = np.minimum(counts / max_count, 1) ** WEIGHT_EXPONENT
                yield np.stack([words, contexts], axis=1), np.log(counts), weights
