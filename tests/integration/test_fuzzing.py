"""Corrupt files and arbitrary op inputs give a result or a clear error, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_nlm
from tests.helpers.support import ROOT
from tf_nlm import data
from tf_nlm.ops import library
from tf_nlm.vectors import WordVectors, evaluation
from tf_nlm.zoo.manifest import Manifest

STORED = ROOT / "tests/stored"
RECIPE = (STORED / "v1/run.toml").read_text()
FILES = {
    "a.txt": (b"One line.\nAnother.\n", lambda path: list(data.read_lines(path))),
    "a.csv": (b'text,label\n"so, so",bad\nfine,good\n', data.read_labelled),
    "a.jsonl": (b'{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n', data.read_labelled),
    "a.conll": (b"-DOCSTART- O\n\nAnn B-PER\nleft O\n\nRome B-LOC\n", data.read_tagged),
    "b.csv": (b"sentence,word,tag\n1,Ann,B-PER\n1,left,O\n2,Rome,B-LOC\n", data.read_tagged),
    "b.jsonl": (b'{"tokens": ["Ann", "left"], "tags": ["B-PER", "O"]}\n', data.read_tagged),
    "a.conllu": (
        b"# global.columns = ID FORM UPOS\n1-2\tdu\t_\n1\tde\tADP\n2\tle\tDET\n",
        data.read_tagged,
    ),
    "b.conll": (b"A title here\n\n# note\n1 Ann NNP B-PER\n2 left VBD O\n", data.read_tagged),
    "c.csv": (b"tokens,tags\n\"['Ann', 'left']\",['B-PER' 'O']\n", data.read_tagged),
    "d.jsonl": (b'{"text": "Ann left", "label": [[0, 3, "PER"]]}\n', data.read_tagged),
    "c.txt": (b"__label__good fine\n__label__bad dull\n", data.read_labelled),
    "c.tsv": (b'"ein\tHund"\ta dog\nhier\t"a ""b"""\n', data.read_pairs),
    "a.tsv": (b"source\ttarget\nein Hund\ta dog\nhier\there\n", data.read_pairs),
    "c.jsonl": (b'{"de": "ein Hund", "en": "a dog"}\n{"de": "da", "en": "so"}\n', data.read_pairs),
    "a.vec": (b"2 2\nking 0.5 1\nqueen -1 2e-1\n", WordVectors.load),
    "a.bin": ((STORED / "v1/vectors.bin").read_bytes(), WordVectors.load),
    "a.arpa": ((STORED / "v1/ngram.arpa").read_bytes(), tf_nlm.zoo.load),
    "a.toml": (RECIPE.encode(), tf_nlm.training.load_recipe),
    "b.txt": (
        b": capitals\na b c d\n",
        lambda path: evaluation.read_analogies(data.read_lines(path)),
    ),
    "b.tsv": (
        b"w1\tw2\tscore\na\tb\t1.5\n",
        lambda path: evaluation.read_ratings(data.read_lines(path)),
    ),
    "manifest.json": (
        (STORED / "v1/vectors/manifest.json").read_bytes(),
        lambda path: Manifest.read(path.parent),
    ),
}
SNIPPETS = [
    *(bytes([byte]) for byte in b"\n\r\t ,;\"'[]{}=:.-#\\09\x00\xff"),
    *(
        b"",
        b"nan",
        b"1e999",
        b"null",
        b"[[1]]",
        b"\xef\xbb\xbf",
        b"9" * 30,
        b"[" * 3000,
        b"\xc2\xb2",
    ),
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([0, 0, 1, 3, 8, 9999]), st.sampled_from(SNIPPETS)),
    min_size=1,
    max_size=3,
)


@pytest.mark.filterwarnings("ignore:.*(skipped|merged labels)")
@pytest.mark.parametrize("name", FILES)
def test_reader_parses_corrupt_file_or_error_includes_path(name, tmp_path):
    @settings(max_examples=200)
    @given(EDITS)
    def check_edits(edits):
        content, read = FILES[name]
        for fraction, length, snippet in edits:
            offset = int(fraction * len(content))
            content = content[:offset] + snippet + content[offset + length :]
        (tmp_path / name).write_bytes(content)
        message = str(tmp_path)
        try:
            read(tmp_path / name)
        except (ValueError, FileNotFoundError) as error:
            message = str(error)
        assert str(tmp_path) in message

    check_edits()


# Each input's type and axes. Capitals are products: G is 4 * w, and H is h * w.
CROSS_ENTROPY_OPTIONS = {"ignore_class": -100, "label_smoothing": 0.1, "z_loss": 0.0}
LSTM = "float:btG float:wG float:bw float:bw bool:bt"
ATTENTION = "float:btH float:bhvw float:bhvw float:bv int32:"
OPS = {
    "softmax_cross_entropy": (
        "int64:t float:tv",
        {"with_gradients": True, **CROSS_ENTROPY_OPTIONS},
    ),
    "softmax_cross_entropy_grad": ("int64:t float:tv float:t", CROSS_ENTROPY_OPTIONS),
    "linear_cross_entropy": (
        "int64:t float:tw float:vw float:v float:t float:t",
        {"with_gradients": True, **CROSS_ENTROPY_OPTIONS},
    ),
    "lstm": (LSTM, {}),
    "lstm_grad": (f"{LSTM} float:btw float:btw float:bw float:bw", {}),
    "affine": ("float:tw float:wv float:v", {"activation": "gelu", "is_transposed": False}),
    "layer_norm": ("float:tw float:w float:w", {"epsilon": 1e-5}),
    "attention": (ATTENTION, {"is_causal": True, "dropout": 0.1}),
    "attention_grad": (f"{ATTENTION} float:btH", {"is_causal": False, "dropout": 0.1}),
    "word2vec": (
        "table:vw table:vw int32:t int32:t int32:t int32:th float:t",
        {"is_cbow": True, "max_threads": 2},
    ),
    "glove": ("table:vw table:v2 int32:t2 float:t float:t float:", {"max_threads": 2}),
}


def create_random_input(rng, input_type, shape):
    is_extreme = rng.random() < 0.15
    if input_type.startswith("int"):
        choices = [0, 1, 40, -1, -100, 2**31 - 1, -(2**31)] if is_extreme else [0]
        return tf.constant(rng.choice(choices, shape), input_type)
    if input_type == "bool":
        return tf.constant(rng.random(shape) < 0.7)
    values = (
        rng.choice([0, 1, np.nan, np.inf, -np.inf, 3e38], shape)
        if is_extreme
        else rng.random(shape)
    )
    return (
        tf.constant(values, tf.float32)
        if input_type == "float"
        else tf.Variable(values, dtype="float32")
    )


@pytest.mark.parametrize("name", OPS)
def test_op_accepts_or_rejects_arbitrary_inputs(name):
    op, (inputs, options) = getattr(library.load().ops, f"tf_nlm_{name}"), OPS[name]
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(400):
        sizes = {axis: rng.choice([0, 1, 2, 3, 16, 17, 33]) for axis in "bthvw"}
        sizes |= {"G": 4 * sizes["w"], "H": sizes["h"] * sizes["w"], "2": 2}
        tensors = []
        for input_type, _, axes in (spec.partition(":") for spec in inputs.split()):
            shape = [sizes[axis] for axis in axes]
            if rng.random() < 0.08:
                shape = [shape[1:], [*shape, 2], [size + 1 for size in shape]][rng.integers(3)]
            tensors.append(create_random_input(rng, input_type, shape))
        try:
            op(*(getattr(x, "handle", x) for x in tensors), **options)
            outcomes.add("accepted")
        except tf.errors.InvalidArgumentError:
            outcomes.add("rejected")
    assert outcomes == {"accepted", "rejected"}
