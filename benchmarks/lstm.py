"""A two-layer LSTM on the Penn Treebank, against PyTorch and plain Keras.

Run as `python -m benchmarks.lstm`. The table `race` takes about twenty minutes.
"""

import functools
import itertools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables
from benchmarks.torch_lstm import (
    BATCH_SIZE,
    CLIP_NORM,
    DROPOUT,
    LEARNING_RATE,
    SEQUENCE_LENGTH,
    TorchLSTM,
)
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.data.keras_datasets import create_bptt_dataset
from tf_nlm.tasks import LanguageModel

WIDTHS = (200, 650)
TIMED_BATCH_COUNT = 12
TARGET_PERPLEXITY = 115.0


@functools.cache
def load_treebank() -> tuple[list[str], list[str], tf_nlm.text.WordTokenizer]:
    train, valid = (list(tf_nlm.data.load("ptb", split)) for split in ("train", "valid"))
    return train, valid, tf_nlm.text.WordTokenizer.train(train, conventions="treebank")


def create_model(width: int, gradient: str = "exact") -> LanguageModel:
    network = tf_nlm.models.RNN("lstm", width, 2, DROPOUT, tied=False, locked_dropout=False)
    return LanguageModel(network, load_treebank()[2], gradient)


def create_keras_model(width: int, vocabulary_size: int) -> Any:
    layers = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(vocabulary_size, width)]
    for _ in range(2):
        layers += [keras.layers.Dropout(DROPOUT), keras.layers.LSTM(width, return_sequences=True)]
    return keras.Sequential(
        [*layers, keras.layers.Dropout(DROPOUT), keras.layers.Dense(vocabulary_size)]
    )


def measure_training() -> Rows:
    train, _, tokenizer = load_treebank()
    token_count = TIMED_BATCH_COUNT * BATCH_SIZE * SEQUENCE_LENGTH
    stream = tokenizer.encode_stream(train[:2000])[:token_count]
    dataset = create_bptt_dataset(
        BpttBatches(stream, tokenizer.eos_id, BATCH_SIZE, SEQUENCE_LENGTH)
    )
    pairs = dataset.map(lambda x, y: (x["ids"], y))

    def create_fit_step(model: Any, data: Any) -> Callable[[], Any]:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(LEARNING_RATE, global_clipnorm=CLIP_NORM), loss)
        return functools.partial(model.fit, data, verbose=0, shuffle=False)

    for width in WIDTHS:
        steps: dict[str, Callable[[], Any]] = {
            "plain Keras": create_fit_step(
                create_keras_model(width, tokenizer.vocabulary_size), pairs
            ),
            "PyTorch": functools.partial(TorchLSTM(tokenizer, width, tied=False).fit, stream),
            **{
                name: create_fit_step(create_model(width, name), dataset)
                for name in ("exact", "sampled")
            },
        }
        throughputs = {
            name: len(stream) / ms * 1e3 for name, ms in measure_milliseconds(steps, 3).items()
        }
        ratios = [("exact", "PyTorch"), ("sampled", "PyTorch"), ("sampled", "plain Keras")]
        yield {
            "network": f"2 x {width}",
            **{name: f"{throughput:,.0f}" for name, throughput in throughputs.items()},
            **{f"{a} over {b}": f"{throughputs[a] / throughputs[b]:.2f}x" for a, b in ratios},
        }


def measure_inference() -> Rows:
    _, valid, tokenizer = load_treebank()
    # Excludes `<unk>`, which `score` penalizes more than PyTorch's plain loss does.
    sentences = [line for line in valid if "<unk>" not in line and len(line.split()) > 3]
    prompts = [" ".join(line.split()[:3]) for line in sentences]
    calls = {
        "score, 1 sentence": ("score", sentences[:1]),
        "score, 2,000": ("score", (sentences * 2)[:2000]),
        "perplexity, 500 lines": ("perplexity", valid[:500]),
        "generate, 1 prompt": ("generate", prompts[:1]),
        "generate, 2,000": ("generate", (prompts * 2)[:2000]),
    }
    for width in WIDTHS:
        model, torch_model = create_model(width), TorchLSTM(tokenizer, width, tied=False)
        torch_model.copy_from(model)
        np.testing.assert_allclose(
            model.score(sentences[:9]), torch_model.score(sentences[:9]), 1e-4
        )
        for name, (method, texts) in calls.items():
            models = {"PyTorch": torch_model, "ours": model}
            steps = {
                library: functools.partial(getattr(implementation, method), texts)
                for library, implementation in models.items()
            }
            times = measure_milliseconds(steps, rounds=3)
            ratio = f"{times['PyTorch'] / times['ours']:.2f}x"
            yield {"network": f"2 x {width}", "call": name, **times, "ours over PyTorch": ratio}


def measure_time_to_target() -> Rows:
    """Times both libraries from the lines of text, including tracing and validation."""
    train, valid, tokenizer = load_treebank()
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        result = tf_nlm.training.train(
            "lstm-ptb-quick",
            Path(directory) / "model",
            train=train,
            valid=valid,
            overrides={"conventions": "treebank"},
        )
    seconds = time.monotonic() - start_time
    perplexity = result.scores["valid"]["perplexity"]
    epochs = len(result.training["valid_perplexities"])
    yield {"recipe": "ours", "epochs": epochs, "perplexity": perplexity, "seconds": seconds}

    torch.manual_seed(0)
    start_time = time.monotonic()
    model, stream = TorchLSTM(tokenizer, 200, tied=True), tokenizer.encode_stream(train)
    learning_rate, best_perplexity = LEARNING_RATE, math.inf
    for epoch in itertools.count(1):
        model.fit(stream, learning_rate)
        perplexity = model.perplexity(valid, batch_size=10)
        seconds = time.monotonic() - start_time
        yield {"recipe": "PyTorch", "epochs": epoch, "perplexity": perplexity, "seconds": seconds}
        if perplexity <= TARGET_PERPLEXITY:
            return
        if perplexity < best_perplexity:
            best_perplexity = perplexity
        else:
            learning_rate /= 4


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    print_selected_tables(
        __doc__,
        training=("Tokens per second, with clipped SGD and dropout", measure_training),
        inference=("Milliseconds per call, on the same weights", measure_inference),
        race=(
            f"Wall time to a validation perplexity of {TARGET_PERPLEXITY:.0f}",
            measure_time_to_target,
        ),
    )
