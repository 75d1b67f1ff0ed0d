"""`rnnlm-ptb` in `fit` and `evaluate`, against the same network in plain Keras layers.

Run as `python -m benchmarks.language_model`.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_table

BATCH_COUNT = 12
NO_DROPOUT = {"dropout": 0.0, "input_dropout": 0.0, "embedding_dropout": 0.0}


def create_keras_model(lm: tf_nlm.tasks.LanguageModel) -> Any:
    vocabulary_size, width = lm.head.table.shape
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(vocabulary_size, width),
            keras.layers.SimpleRNN(lm.network.stack.output_width, "relu6", return_sequences=True),
            keras.layers.Dense(width, use_bias=False),
            keras.layers.Dense(vocabulary_size),
        ]
    )


def measure_training(lines: list[str]) -> Rows:
    """Measures without dropout, which the built-in layers apply differently."""
    pretrained = tf_nlm.zoo.load("rnnlm-ptb")
    models = {"plain Keras": create_keras_model(pretrained)}
    for gradient in ("exact", "sampled"):
        network = tf_nlm.models.RNN.from_config({**pretrained.network.get_config(), **NO_DROPOUT})
        models[gradient] = tf_nlm.tasks.LanguageModel(network, pretrained.tokenizer, gradient)
        models[gradient].set_weights(pretrained.get_weights())
    for model in models.values():
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    for batch_size, length in ((20, 35), (64, 32)):
        windows = pretrained.dataset(lines, batch_size, length).take(BATCH_COUNT)
        batches = windows.map(lambda x, y: (x["ids"], y)).cache()
        for method, options in (("fit", {"shuffle": False}), ("evaluate", {})):
            steps: dict[str, Callable[[], Any]] = {
                name: functools.partial(getattr(model, method), batches, verbose=0, **options)
                for name, model in models.items()
            }
            times = measure_milliseconds(steps, rounds=3)
            throughputs = {
                name: BATCH_COUNT * batch_size * length / time * 1e3 for name, time in times.items()
            }
            yield {"call": f"{method}, {batch_size} x {length}"} | {
                name: f"{throughput:,.0f} ({throughput / throughputs['plain Keras']:.1f}x)"
                for name, throughput in throughputs.items()
            }


def main() -> None:
    tf.get_logger().setLevel("ERROR")
    lines = list(tf_nlm.data.load("ptb", "valid"))
    print_table("Tokens per second, with Adam", measure_training(lines))


if __name__ == "__main__":
    main()
