"""Exports, run through TensorFlow's C API in a program without Python or tf_nlm."""

import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import assert_builtin_ops, read_export
from tf_nlm.data.batches import bucket_by_length
from tf_nlm.serving.bucketing import BUCKET_TOKENS, map_length_buckets
from tf_nlm.serving.signatures.base import MAX_TEXT_BYTES
from tf_nlm.serving.signatures.sample_source import choose_sample_source
from tf_nlm.serving.status import attach_status

TEXTS = [
    "The company didn't say, Monday, why sales fell 12%.",
    "",
    "stock prices",
    "Zoë   said 你好",
]


@pytest.fixture(scope="module")
def export_directory(rnnlm, tmp_path_factory):
    """An export that was moved, and whose original directory was deleted."""
    base_directory = tmp_path_factory.mktemp("source")
    moved_directory = shutil.move(
        tf_nlm.serving.export(rnnlm, base_directory), tmp_path_factory.mktemp("moved")
    )
    shutil.rmtree(base_directory)
    return moved_directory


def test_export_has_builtin_ops_and_rest_compatible_signatures(export_directory):
    assert_builtin_ops(export_directory)
    signatures = {
        k: v
        for k, v in read_export(export_directory).signature_def.items()
        if not k.startswith("__")
    }
    assert {
        name: set(signature.outputs) - {"status"} for name, signature in signatures.items()
    } == {
        "serving_default": {"log_prob", "tokens", "oov"},
        "next_token": {"tokens", "log_probs"},
        "generate": {"text"},
    }
    for signature in signatures.values():
        assert list(signature.inputs) == ["text"]
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert tensor.tensor_shape.dim[0].size == -1
            assert tf.as_dtype(tensor.dtype) in (tf.string, tf.float32, tf.int32)


def test_score_signature_matches_python(serve, export_directory, rnnlm):
    result = serve(export_directory, "serving_default", TEXTS)
    np.testing.assert_allclose(np.float32(result["log_prob"]), rnnlm.score(TEXTS), rtol=1e-5)
    assert (result["tokens"], result["oov"]) == (["12", "1", "3", "4"], ["0", "0", "0", "2"])


def test_next_token_signature_matches_python(serve, export_directory, rnnlm):
    result = serve(export_directory, "next_token", TEXTS)
    for row, text in enumerate(TEXTS):
        logits = rnnlm([[rnnlm.tokenizer.eos_id, *rnnlm.tokenizer.encode(text)]])[0, -1]
        log_probs, ids = tf.math.top_k(tf.nn.log_softmax(logits), 10)
        row_slice = slice(10 * row, 10 * row + 10)
        assert result["tokens"][row_slice] == [rnnlm.tokenizer.vocabulary[i] for i in ids]
        np.testing.assert_allclose(np.float32(result["log_probs"][row_slice]), log_probs, atol=1e-4)


def test_generate_signature_matches_python(serve, export_directory, rnnlm):
    texts = serve(export_directory, "generate", ["The company said", *TEXTS])["text"]
    assert texts == rnnlm.generate(["The company said", *TEXTS])
    assert "<unk>" not in " ".join(texts)
    assert "<unk>" in rnnlm.generate(["The company said"], skip_unknown=False)[0]


@pytest.mark.parametrize(
    "options", [{"num_beams": 3, "max_new_tokens": 4}, {"top_p": 0.9, "seed": 1}], ids=str
)
def test_export_stores_generation_options(serve, trained, tmp_path, options):
    texts = ["A dog said", "", "The old"]
    result = serve(tf_nlm.serving.export(trained, tmp_path, **options), "generate", texts)
    assert result["text"] == [trained.generate([text], **options)[0] for text in texts]


def test_invalid_row_gets_status_without_affecting_other_rows(
    serve, export_directory, rnnlm, tmp_path
):
    # Several windows of the recurrent state.
    max_length_text = ("a" * 31 + " ") * (MAX_TEXT_BYTES // 32)
    files = [tmp_path / "too long", tmp_path / "longest"]
    files[0].write_text(max_length_text + "a")
    files[1].write_text(max_length_text)
    result = serve(export_directory, "serving_default", [os.fsdecode(b"caf\xe9"), TEXTS[0], *files])
    assert result["status"] == [
        "not valid UTF-8",
        "ok",
        f"longer than {MAX_TEXT_BYTES} bytes",
        "ok",
    ]
    first, second = rnnlm.score([TEXTS[0], max_length_text])
    np.testing.assert_allclose(np.float32(result["log_prob"]), [0, first, 0, second], rtol=1e-4)


def test_signatures_accept_empty_batch(export_directory):
    model = tf.saved_model.load(export_directory)
    for signature in model.signatures.values():
        assert all(
            len(output) == 0 for output in signature(text=tf.constant([], tf.string)).values()
        )


def test_export_increments_version_and_cleans_up_on_failure(lm, tmp_path, monkeypatch):
    assert tf_nlm.serving.export(lm, tmp_path) == tmp_path / "1"
    (tmp_path / "9").mkdir()
    assert tf_nlm.serving.export(lm, tmp_path) == tmp_path / "10"

    def fail_during_save(module, directory, *_):
        Path(directory).mkdir()
        raise OSError("No space left on device")

    monkeypatch.setattr(tf.saved_model, "save", fail_during_save)
    with pytest.raises(OSError, match="No space"):
        tf_nlm.serving.export(lm, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "10", "9"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_export_rejects_weights_that_are_not_finite(lm, tmp_path, value):
    table = lm.network.embedding.embeddings
    table.assign(np.where(np.eye(*table.shape), value, table))
    with pytest.raises(ValueError, match=r"embedding\.embeddings holds NaN or infinity"):
        tf_nlm.serving.export(lm, tmp_path)
    assert not list(tmp_path.iterdir())


def test_export_rejects_options_that_do_not_apply(lm, tmp_path):
    with pytest.raises(ValueError, match="`truncation` applies to the exports of encoders"):
        tf_nlm.serving.export(lm, tmp_path, truncation=True)
    with pytest.raises(ValueError, match=r"'max_length'; the valid options are max_new_tokens"):
        tf_nlm.serving.export(lm, tmp_path, max_length=9)
    with pytest.raises(ValueError, match="glob pattern"):
        tf_nlm.serving.export(lm, tmp_path / "run[1]" / "model")
    with pytest.raises(ValueError, match="gs"):
        tf_nlm.serving.export(lm, "gs://bucket/model")


def test_attach_status_reports_nan_and_clips_infinity():
    outputs = attach_status(tf.constant(["ok", "ok"]), x=tf.constant([[np.nan, 1], [-np.inf, 1]]))
    assert outputs["status"].numpy().tolist() == [b"the result is not a number", b"ok"]
    np.testing.assert_array_equal(outputs["x"], [[0, 0], [np.finfo("f").min, 1]])


@pytest.mark.parametrize("lengths", [[], [7], [5] * 31 + [300] + [5] * 32, list(range(1, 90))])
def test_length_buckets_match_python_and_bound_padding(lengths):
    values = tf.constant(lengths, tf.int64)

    def get_padded_lengths(indices):
        return tf.zeros_like(indices, tf.int64) + tf.reduce_max(tf.gather(values, indices))

    padded = tf.function(lambda: map_length_buckets(get_padded_lengths, values))().numpy()
    buckets = list(bucket_by_length(lengths, BUCKET_TOKENS, BUCKET_TOKENS))
    assert padded.sum() == sum(len(rows) * lengths[rows[0]] for rows in buckets)
    assert (padded >= lengths).all()
    assert padded.sum() <= 1.25 * sum(lengths)


def test_sample_source_is_in_source_language():
    translator = tf_nlm.zoo.load("transformer-multi30k-de-en")
    assert choose_sample_source(translator) == "Ein Mann liest ein Buch."


@pytest.mark.slow
def test_translator_gives_nfc_result_for_decomposed_text(tmp_path):
    translator = tf_nlm.zoo.load("transformer-multi30k-de-en")
    composed = "Zwei Männer überqueren eine Brücke. Ältere Frauen sitzen im Café. Über uns."
    texts = [composed, unicodedata.normalize("NFD", composed)]
    expected = translator.translate(texts[:1]) * 2
    assert "bridge" in expected[0]
    assert translator.translate(texts) == expected
    saved_model = tf.saved_model.load(tf_nlm.serving.export(translator, tmp_path))
    actual = saved_model.signatures["serving_default"](tf.constant(texts))["text"].numpy()
    assert [text.decode() for text in actual] == expected
