"""Word vectors against gensim: `python -m benchmarks.word_vectors [--tables NAME ...]`.

Each run uses a new process. A timing covers everything from the file to the vectors, including
the import of the library.
"""

import functools
import multiprocessing
import re
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables
from tf_nlm.vectors import WordVectors, glove, word2vec

THREADS = 2
COMMON_OPTIONS: dict[str, Any] = {"window": 5, "sample": 1e-4, "min_count": 5}
_get_temporary_directory = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def write_corpus(copies: int = 1) -> Path:
    """Writes `copies` copies of `enwiki`, reduced to lowercase letters, to a temporary file."""
    path = Path(_get_temporary_directory().name, f"{copies}.txt")
    lines = tf_nlm.data.load("enwiki", "train")
    rows = (" ".join(re.findall("[a-z]+", line.lower())) for line in lines)
    text = "".join(f"{row}\n" for row in rows if row)
    with path.open("w") as file:
        file.writelines([text] * copies)
    return path


def train_gensim_word2vec(path: Path, cbow: bool, hierarchical: bool) -> WordVectors:
    from gensim.models import Word2Vec

    variant = {"sg": not cbow, "hs": hierarchical, "negative": 0 if hierarchical else 5}
    trained = Word2Vec(corpus_file=str(path), workers=THREADS, **variant, **COMMON_OPTIONS).wv
    return WordVectors(trained.index_to_key, trained.vectors)


def _measure_in_process(train: Callable[[], WordVectors]) -> dict[str, object]:
    start_time = time.monotonic()
    vectors = train()
    seconds = time.monotonic() - start_time
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    analogies = vectors.evaluate_analogies(tf_nlm.data.load("analogies", "test"))
    pairs = vectors.evaluate_similarity(tf_nlm.data.load("wordsim353", "test"))
    return {
        "words": f"{len(vectors):,}",
        "seconds": seconds,
        "peak GB": f"{peak_kilobytes * 1024 / 1e9:.2f}",
        "analogies": f"{analogies.accuracy:.3f}",
        "WordSim-353": f"{pairs.spearman:.3f}",
    }


def measure_training(
    train: Callable[..., WordVectors], path: Path, **options: Any
) -> dict[str, object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_in_process, functools.partial(train, path, **options)).result()


def measure_word2vec(hierarchical: bool) -> Rows:
    for cbow in (False, True):
        variant = {"cbow": cbow, "hierarchical": hierarchical}
        name = "CBOW" if cbow else "skip-gram"
        yield {
            "form": name,
            "library": "gensim",
            **measure_training(train_gensim_word2vec, write_corpus(), **variant),
        }
        result = measure_training(
            word2vec, write_corpus(), threads=THREADS, quiet=True, **variant, **COMMON_OPTIONS
        )
        yield {"form": name, "library": "ours", **result}


def measure_glove() -> Rows:
    yield measure_training(glove, write_corpus(), threads=THREADS, quiet=True)


def measure_scaling() -> Rows:
    """Scales `min_count` with the number of copies, so that the vocabulary is constant."""
    for train in (word2vec, glove):
        for copies in (1, 10):
            options = {"epochs": 1, "min_count": 5 * copies, "threads": THREADS, "quiet": True}
            row = list(measure_training(train, write_corpus(copies), **options).items())[:3]
            yield {"trainer": train.__name__, "copies": copies, **dict(row)}


def measure_loading_and_queries() -> Rows:
    from gensim.models import KeyedVectors

    values = np.random.default_rng(0).normal(size=(100_000, 100)).round(6)
    vectors = WordVectors([f"word{index}" for index in range(len(values))], values)
    text_path, binary_path = (
        Path(_get_temporary_directory().name, name) for name in ("vectors.txt", "vectors.bin")
    )
    vectors.save(binary_path)
    load_gensim, words = KeyedVectors.load_word2vec_format, vectors.words[:500]
    gensim_vectors = load_gensim(binary_path, binary=True)
    gensim_vectors.save_word2vec_format(str(text_path))
    calls: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "load text": (lambda: load_gensim(text_path), lambda: WordVectors.load(text_path)),
        "load binary": (
            lambda: load_gensim(binary_path, binary=True),
            lambda: WordVectors.load(binary_path),
        ),
        "1 query": (
            lambda: gensim_vectors.most_similar("word0"),
            lambda: vectors.most_similar("word0"),
        ),
        "500 queries": (
            lambda: list(map(gensim_vectors.most_similar, words)),
            lambda: vectors.most_similar_batch(words),
        ),
    }
    for name, pair in calls.items():
        times = measure_milliseconds(dict(zip(("gensim", "ours"), pair, strict=True)), rounds=1)
        yield {"call": name, **times, "speed": f"{times['gensim'] / times['ours']:.2f}x"}


if __name__ == "__main__":
    print_selected_tables(
        __doc__,
        negatives=("word2vec with 5 negatives", functools.partial(measure_word2vec, False)),
        tree=("word2vec with a hierarchical softmax", functools.partial(measure_word2vec, True)),
        glove=("GloVe", measure_glove),
        scaling=("One epoch, on copies of the text", measure_scaling),
        using=("Milliseconds, on 100,000 vectors of width 100", measure_loading_and_queries),
    )
