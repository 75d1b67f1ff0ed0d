"""Test data factories, reference implementations and assertions."""

import contextlib
import functools
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_nlm
from tf_nlm.zoo.importers import hub

ROOT = Path(__file__).parents[2]
EDGE_CASE_TEXTS = [
    "  Two  spaces,\n\nnew lines\r\n and a tab\t ",
    "Zoë's café, cafe\u0301 and İstanbul — or ΟΔΟΣ – isn't it?!",
    "北京欢迎你。こんにちは 한국어 १२३ 4²",
    "👩\u200d👩\u200d👧 \x00\x07\u200b\ufeff\ufffd end",
    "a" * 300 + " " + "supercalifragilistic" * 4,
    "one<|endoftext|> two  <|endoftext|>[MASK] [SEP]x [mask]",
]
NAMES = {"PER": ["Ann Lee", "Bob", "Carla Diaz"], "LOC": ["Rome", "Oslo", "New York"]}
REFERENCE_ACTIVATIONS = {
    "linear": tf.identity,
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "gelu": tf.nn.gelu,
    "gelu_tanh": functools.partial(tf.nn.gelu, approximate=True),
}


@functools.cache
def fetch_hub_directory(repository, with_weights=True):
    return hub.fetch_repository(f"hf://{repository}", with_weights)


def create_classification_examples(count):
    choose = random.Random(0).choice
    words = {"bad": ["dull", "poor"], "good": ["fine", "great"]}
    prefixes = ["the film was", "a play that is", "so"]
    return [(f"{choose(prefixes)} {choose(words[x])}", x) for x in ["bad", "good"] * (count // 2)]


def create_tagging_examples(count):
    choose = random.Random(0).choice

    def create_tagged_words(slot):
        words = choose(NAMES[slot]).split() if slot in NAMES else [slot]
        prefixes = "BI" if slot in NAMES else ""
        return [
            (word, f"{prefixes[i]}-{slot}" if prefixes else "O") for i, word in enumerate(words)
        ]

    templates = [
        ["Then", "PER", "left", "LOC", "."],
        ["PER", "saw", "LOC"],
        ["In", "LOC", "is", "PER"],
    ]
    sentences = (
        [pair for slot in choose(templates) for pair in create_tagged_words(slot)]
        for _ in range(count)
    )
    return [tuple(map(list, zip(*sentence, strict=True))) for sentence in sentences]


def create_translation_pairs(count):
    """Returns pairs whose target has the translated words in reverse order."""
    words = {"ein": "a", "roter": "red", "Hund": "dog", "läuft": "runs", "hier": "here"}
    generator = random.Random(0)
    sources = (generator.sample(list(words), generator.randint(1, 4)) for _ in range(count))
    return [
        (" ".join(source), " ".join(words[word] for word in source[::-1])) for source in sources
    ]


def get_fsdd_path(name):
    return tf_nlm.data.load("fsdd", "test")[0].source.with_name(f"{name}.wav")


def create_language_model(lines, gradient="exact", **network):
    tokenizer = tf_nlm.text.WordTokenizer.train(lines)
    return tf_nlm.tasks.LanguageModel(
        tf_nlm.models.RNN(**{"width": 16, **network}), tokenizer, gradient
    )


def compute_log_probs(model, ids):
    """Returns the log probability of each id given the preceding ids, from the unfused logits."""
    log_probs = tf.nn.log_softmax(model([[model.tokenizer.eos_id, *ids[:-1]]])[0]).numpy()
    return log_probs[np.arange(len(ids)), ids]


def scale_weights(model, factor=4):
    """Scales up the weights, so that an untrained model's predictions depend on its state."""
    for weight in model.trainable_weights:
        weight.assign(weight * factor)
    return model


def evaluate(model, *data, **options):
    return model.evaluate(*data, verbose=0, return_dict=True, **options)


def run_command(*command, env=None, check=True, **options):
    result = subprocess.run(
        list(map(str, command)),
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("localhost", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def run_python(code, *arguments, **options):
    return run_command(sys.executable, "-c", code, *arguments, **options)


def create_loss_inputs(token_count, width, vocabulary_size, seed=0, spread=3.0):
    """Returns labels (a fifth of them ignored), hidden states, table, bias and weights."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(vocabulary_size, size=token_count)
    labels[2::5] = -100
    hidden = generator.normal(size=(token_count, width))
    table = generator.normal(size=(vocabulary_size, width)) * spread / width**0.5
    floats = (
        hidden,
        table,
        generator.normal(size=vocabulary_size),
        generator.uniform(0.5, 2, size=token_count),
    )
    return labels, *(x.astype(np.float32) for x in floats)


def compute_reference_losses(labels, logits, label_smoothing=0.0, z_loss=0.0):
    """Computes TensorFlow's built-in cross-entropy, which shares no code with tf_nlm's ops."""
    vocabulary_size = logits.shape[-1]
    target = tf.one_hot(labels, vocabulary_size, dtype=logits.dtype) * (1 - label_smoothing)
    losses = tf.nn.softmax_cross_entropy_with_logits(
        target + label_smoothing / vocabulary_size, logits
    )
    losses += z_loss * tf.reduce_logsumexp(logits, -1) ** 2
    return losses * tf.cast(tf.not_equal(labels, -100), logits.dtype)


def compute_reference_linear_losses(labels, hidden, table, bias, **options):
    return compute_reference_losses(
        labels, tf.tensordot(hidden, table, [[-1], [1]]) + bias, **options
    )


def compute_with_gradients(function, *values, upstream=None, dtype=None):
    """Returns the result and its gradient with respect to each value, as float64 arrays."""
    values = [tf.cast(x, dtype) if dtype else tf.convert_to_tensor(x) for x in values]
    with tf.GradientTape() as tape:
        tape.watch(values)
        result = function(*values)
    upstream = None if upstream is None else tf.cast(upstream, result.dtype)
    return [
        tf.cast(x, "float64").numpy() for x in (result, *tape.gradient(result, values, upstream))
    ]


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, tolerance=2e-6):
    errors = [compute_relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert np.max(errors) < tolerance, errors


def get_graph_nodes(graph_def):
    return [*graph_def.node, *(node for f in graph_def.library.function for node in f.node_def)]


def read_export(directory):
    saved = saved_model_pb2.SavedModel.FromString((Path(directory) / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


def assert_builtin_ops(directory):
    graph = read_export(directory).graph_def
    names = {node.op for node in get_graph_nodes(graph)}
    assert "MatMul" in names
    assert not [
        name for name in names if name.startswith(("TfNlm", "Xla", "Cudnn")) or "PyFunc" in name
    ]
    attribute_owners = [*get_graph_nodes(graph), *graph.library.function]
    assert not any(owner.attr["_XlaMustCompile"].b for owner in attribute_owners)


def run_reference_lstm(mask, projected_inputs, kernel, hidden_state, cell_state):
    """Runs Keras's cell, and stacks each step's output, the final hidden and the cell state."""
    cell = keras.layers.LSTMCell(len(kernel), use_bias=False, dtype=projected_inputs.dtype.name)
    cell.build(projected_inputs.shape[::2])
    weights = [tf.eye(kernel.shape[1], dtype=kernel.dtype), kernel]
    outputs = []
    for step in range(mask.shape[1]):
        (_, new_state), _ = cell.stateless_call(
            weights,
            cell.non_trainable_variables,
            projected_inputs[:, step],
            [hidden_state, cell_state],
        )
        hidden_state, cell_state = tf.unstack(
            tf.where(mask[:, step, None], new_state, [hidden_state, cell_state])
        )
        outputs.append(hidden_state)
    return tf.stack([*outputs, hidden_state, cell_state], 1)


def run_reference_attention(queries, keys, values, bias, is_causal, dropout_scales=1.0):
    batch_size, head_count, key_length, head_dim = keys.shape
    query_length = queries.shape[1]
    scores = tf.einsum(
        "bthd,bhsd->bhts",
        tf.reshape(queries, (batch_size, query_length, head_count, head_dim)),
        keys,
    )
    causal_bias = (
        np.triu(np.full((query_length, key_length), -np.inf), key_length - query_length + 1)
        if is_causal
        else 0
    )
    weights = tf.nn.softmax(
        scores / head_dim**0.5 + (np.float64(bias)[:, None, None] + causal_bias)
    )
    return tf.reshape(tf.einsum("bhts,bhsd->bthd", weights * dropout_scales, values), queries.shape)


def create_word2vec_examples(count, row_count, window=3, target_count=4):
    """Returns kernel arguments with repeated rows, empty windows and padded binary targets."""
    generator = np.random.default_rng(0)
    positions = np.arange(count)
    examples = {
        "words": generator.integers(row_count, size=count),
        "starts": np.maximum(positions - generator.integers(window + 1, size=count), 0),
        "stops": np.minimum(positions + 1 + generator.integers(window + 1, size=count), count),
        "decisions": generator.integers(-1, 2 * row_count, (count, target_count)),
    }
    learning_rates = generator.uniform(0.05, 0.1, count).astype("float32")
    return {name: x.astype("int32") for name, x in examples.items()} | {"rates": learning_rates}
