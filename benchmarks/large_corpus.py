"""Memory and input time on 100 MB and 1 GB of text: `python -m benchmarks.large_corpus`."""

import functools
import itertools
import os
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tf_nlm
from benchmarks.measure import Rows, print_selected_tables

# A tiny network: an epoch takes minutes, and its memory is negligible next to that of the input.
RECIPE = """
data.vocabulary_size = 500
network = { name = "FNN", width = 8, embedding_width = 8, context = 2 }
training = { epochs = 1, batch_size = 128, sequence_length = 128, optimizer = "adamw" }
"""
TIMED_STEPS = 40


def write_corpus(path: Path, megabytes: int, line_end: str = "\n") -> Path:
    """Writes copies of Wikipedia, each in another Caesar cipher, so the vocabulary grows."""
    letters = string.ascii_lowercase
    ciphers = (str.maketrans(letters, letters[i:] + letters[:i]) for i in itertools.count())
    lines = (
        line.translate(cipher) for cipher in ciphers for line in tf_nlm.data.load("enwiki", "train")
    )
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write((next(lines) + line_end).encode())
    return path


def measure_command(*arguments: object) -> str:
    """Runs `tf-nlm` with `arguments`, and returns its peak resident memory and wall time."""
    start_time = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "tf_nlm", *map(str, arguments)], stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tf-nlm with arguments {arguments} failed with wait status {status}")
    return f"{usage.ru_maxrss / 1000:.0f} MB, {time.monotonic() - start_time:.0f} s"


def measure_memory() -> Rows:
    corpora = {"100 MB": (100, "\n"), "1 GB": (1000, "\n"), "100 MB in one line": (100, " ")}
    for name, (megabytes, line_end) in corpora.items():
        with tempfile.TemporaryDirectory() as directory:
            recipe, corpus_path, output_directory = (
                Path(directory, filename) for filename in ("a.toml", "a.txt", "out")
            )
            recipe.write_text(RECIPE)
            write_corpus(corpus_path, megabytes, line_end)
            train_usage = measure_command(
                "train", recipe, "--train", corpus_path, "--out", output_directory
            )
            yield {
                "text": name,
                "train": train_usage,
                "evaluate": measure_command("evaluate", output_directory, corpus_path),
            }


def measure_input(megabytes: int = 1000, names: tuple[str, ...] = ("rnnlm-ptb",)) -> Rows:
    from tf_nlm.training.model_factory import create_model_adapter
    from tf_nlm.training.optimizer import create_optimizer
    from tf_nlm.training.splits import DataSplits

    with tempfile.TemporaryDirectory() as directory:
        lines = tf_nlm.data.read_lines(write_corpus(Path(directory, "a.txt"), megabytes))
        for name in names:
            recipe = tf_nlm.training.load_recipe(name).with_overrides({"most_examples": 0})
            adapter = create_model_adapter(recipe, DataSplits.from_examples(recipe, lines, None))
            batches, model = adapter.create_batches(np.random.default_rng(0)), adapter.model
            start_time = time.monotonic()
            batch_count = sum(1 for _ in adapter.create_dataset(batches[:20_000]))
            input_seconds = (time.monotonic() - start_time) / batch_count
            model.compile(create_optimizer(recipe.training, len(batches), model.trainable_weights))
            model.fit(adapter.create_dataset(batches[:TIMED_STEPS]), verbose=0)
            dataset, start_time = adapter.create_dataset(batches[:TIMED_STEPS]), time.monotonic()
            model.fit(dataset, verbose=0)
            step_seconds = (time.monotonic() - start_time) / TIMED_STEPS
            times = {"input, ms": f"{1e3 * input_seconds:.2f}", "step, ms": 1e3 * step_seconds}
            yield {"recipe": name, **times, "input fraction": f"{input_seconds / step_seconds:.1%}"}


if __name__ == "__main__":
    measure_encoder_input = functools.partial(
        measure_input, 100, ("bert-wikitext2", "elmo-wikitext2")
    )
    print_selected_tables(
        __doc__,
        memory=("Peak memory and time of a command", measure_memory),
        input=("Time to create a batch, and of a training step, on 1 GB", measure_input),
        encoders=("The same on 100 MB", measure_encoder_input),
    )
