"""Time and memory of estimating a 5-gram model: `python -m benchmarks.ngram [FILE ...]`.

The Penn Treebank is always measured. Each file keeps its whole vocabulary.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tf_nlm
from benchmarks.measure import print_table


def measure_estimation(path: Path, conventions: str) -> dict[str, object]:
    network = tf_nlm.models.NGram(5)  # Imports TensorFlow, which is excluded from the timing.
    start_time = time.monotonic()
    lines = tf_nlm.data.read_lines(path)
    tokenizer = tf_nlm.text.WordTokenizer.train(lines, sys.maxsize, conventions)
    lm = tf_nlm.tasks.LanguageModel(network, tokenizer)
    lm.adapt(lines)
    return {
        "text": path.name,
        "vocabulary": f"{tokenizer.vocabulary_size:,}",
        "n-grams": f"{sum(network.get_config()['sizes']):,}",
        "seconds": time.monotonic() - start_time,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main() -> None:
    paths = [tf_nlm.data.load("ptb", "train").path, *map(Path, sys.argv[1:])]
    conventions = ["treebank", *["natural"] * len(paths)]
    # One process per file, so that the peak memory is measured separately.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print_table("From the file to the model", pool.map(measure_estimation, paths, conventions))


if __name__ == "__main__":
    main()
