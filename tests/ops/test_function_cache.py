"""Traced functions: bounded, never stale, and an error instead of a deadlock after a fork."""

import os

import numpy as np
import pytest

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import run_python, scale_weights
from tf_nlm.ops.function_cache import FunctionCache


def test_cache_evicts_least_recently_used_function():
    cache, traces = FunctionCache(max_functions=2), []
    for name in "abacab":
        cache.get_function(name, lambda x, name=name: traces.append(name) or x, [((), "int32")])
    assert traces == ["a", "b", "c", "b"]
    assert len(cache) == 2


def test_cache_key_includes_signature_and_kernels():
    cache = FunctionCache()
    for dtype in ("int32", "float32"):
        assert cache.get_function("copy", lambda x: x, [((), dtype)])(1).dtype == dtype
    with tf_nlm.ops.use_portable():
        cache.get_function("copy", lambda x: x, [((), "int32")])
    assert len(cache) == 3


def test_numeric_generation_options_share_one_trace():
    model = scale_weights(tiny.gpt()[0])
    texts = set()
    for size in (2, 3, 5):
        options = {"temperature": size / 2, "top_k": size, "top_p": 1 - 1 / size**2, "seed": 0}
        options |= {"max_new_tokens": size, "repetition_penalty": size}
        (text,) = model.generate(["Bob"], **options)
        assert "".join(model.stream("Bob", **options)) == text
        texts.add(text)
    assert len(texts) == 3
    assert len(model.function_cache) == 2  # For `generate` and for `stream`.


def test_numeric_search_options_share_one_trace():
    model = scale_weights(tiny.translator()[0])
    for size in (1, 2, 3):
        (beams,) = model.n_best(["ein Hund"], max_new_tokens=size, length_penalty=size)
        assert max(beam.tokens for beam in beams) == size
    assert len(model.function_cache) == 1


def test_embed_follows_changed_attributes():
    model, _ = tiny.embedder()
    model.embed(tiny.LINES)
    model.pooling = "first"
    expected = np.asarray(model(model.inputs(tiny.LINES)))[:, 0]
    np.testing.assert_allclose(model.embed(tiny.LINES), expected, rtol=1e-6)
    model.normalize, model.truncate_dim = True, 3
    expected = (expected / np.linalg.norm(expected, axis=1, keepdims=True))[:, :3]
    np.testing.assert_allclose(model.embed(tiny.LINES), expected, rtol=1e-5)
    model.pooling = "median"
    with pytest.raises(ValueError, match="pooling must be one of"):
        model.embed(tiny.LINES)


def test_tag_follows_changed_strict():
    model, _ = tiny.tagger()
    model.head.bias.assign([0, 0, 9, 0, -9])  # I-PER has the highest score for every word.
    model.head.bias.assign_add([0, -99, 0, -99, 0])
    assert model.tag(["Bob saw Rome"]) == [[]]
    model.strict = False
    assert [entity.text for entity in model.tag(["Bob saw Rome"])[0]] == ["Bob saw Rome"]


def test_forked_process_raises_error_that_names_spawn(lm, monkeypatch):
    lm.score(["The cat"])
    monkeypatch.setattr(os, "getpid", lambda: 0)
    for call in (lambda: lm.score(["a"]), lambda: lm([[0]]), lambda: tf_nlm.zoo.load("rnnlm-ptb")):
        with pytest.raises(RuntimeError, match="spawn start method"):
            call()


@pytest.mark.slow
def test_forked_pool_raises_instead_of_hanging():
    code = """
import multiprocessing, tf_nlm
lm = tf_nlm.zoo.load("rnnlm-ptb")
def score(text):
    return lm.score([text])
score("a")
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(score, ["a"])
"""
    assert "spawn start method" in run_python(code, check=False, timeout=200).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "max_compilations"), [("lstm-ptb", 2), ("gpt", 3)])
def test_measure_on_jax_compiles_once_for_each_shape(name, max_compilations, tmp_path):
    model = tf_nlm.zoo.load(name) if name != "gpt" else tiny.gpt()[0]
    lines = tiny.LINES * (400 if name != "gpt" else 20)
    code = """
import sys, jax, tf_nlm
model, events = tf_nlm.zoo.load(sys.argv[1]), []
model.perplexity(["a"])
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
model.perplexity(sys.argv[2:])
count = sum("backend_compile" in name for name in events)
events.clear()
print(model.perplexity(sys.argv[2:]), count, sum("backend_compile" in name for name in events))
"""
    path = tf_nlm.zoo.save(model, tmp_path / "model")
    output = run_python(code, path, *lines, env={"KERAS_BACKEND": "jax"}).stdout
    perplexity, first_count, second_count = map(float, output.split())
    assert perplexity == pytest.approx(model.perplexity(lines), rel=1e-4)
    assert 0 < first_count <= 3 * max_compilations  # With the slices of each shape's results.
    assert second_count == 0
