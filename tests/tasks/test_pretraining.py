"""The masked and the bidirectional language model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import assert_builtin_ops, evaluate
from tf_nlm import models, tasks, text
from tf_nlm.common.types import IGNORE
from tf_nlm.preprocessing.masked_lm import create_masked_batches

NUMBER_TOKENIZER = text.WordPieceTokenizer(
    [*text.word_piece_tokenizer.SPECIAL_TOKENS, *map(str, range(20_000))]
)
NUMBER_LINES = [" ".join(map(str, range(start, start + 8))) for start in range(0, 20_000, 8)]


def sample_batches(pairs, seed):
    stream, random = NUMBER_TOKENIZER.encode_stream(NUMBER_LINES), np.random.default_rng(seed)
    return create_masked_batches(NUMBER_TOKENIZER, stream, 16, 42 + pairs, pairs, random)


def restore_masked_ids(inputs, labels):
    ids, (rows, columns) = inputs["ids"].copy(), np.nonzero(labels != IGNORE)
    input_ids = ids[rows, inputs["positions"][rows, columns]]
    ids[rows, inputs["positions"][rows, columns]] = labels[rows, columns]
    return ids, input_ids, labels[rows, columns]


def test_masking_is_80_10_10_of_15_percent_and_resampled_each_epoch():
    ids, input_ids, labels = (
        np.concatenate(x, axis=None)
        for x in zip(*(restore_masked_ids(*b) for b in sample_batches(False, 0)), strict=True)
    )
    assert sorted(ids[ids >= 5]) == list(range(5, 20_005))
    assert len(labels) == 0.15 * 20_000
    assert labels.min() >= 5
    assert np.mean(input_ids == NUMBER_TOKENIZER.mask_id) == pytest.approx(0.8, abs=0.02)
    assert np.mean(input_ids == labels) == pytest.approx(0.1, abs=0.02)
    assert input_ids.min() == NUMBER_TOKENIZER.mask_id
    next_epoch_labels = np.concatenate([y for _, y in sample_batches(False, 1)], axis=None)
    assert np.isin(next_epoch_labels, labels).mean() < 0.2


def test_half_of_second_segments_follow_first():
    follows, is_random = [], []
    for inputs, labels in sample_batches(True, 0):
        for ids, segments in zip(
            restore_masked_ids(inputs, labels)[0], inputs["segments"], strict=True
        ):
            second = segments.argmax()
            assert (ids[0], ids[second - 1]) == (NUMBER_TOKENIZER.start_id, NUMBER_TOKENIZER.eos_id)
            assert (ids[second] - 5) % 8 == 0  # At the start of a line, either way.
            follows.append((ids[second] - ids[second - 2]) % 20_000 == 1)
        is_random += list(inputs["is_random"])
    np.testing.assert_array_equal(follows, np.logical_not(is_random))
    assert np.mean(is_random) == pytest.approx(0.5, abs=0.06)


def test_masked_language_model_learns_saves_and_exports(tmp_path, serve):
    lines = ["one two three four five six"] * 200
    network = models.BERT(24, 1, 2, max_length=16, dropout=0.0, attention_dropout=0.0)
    model = tasks.MaskedLanguageModel(network, text.WordPieceTokenizer.train(lines, 60), True)
    model.adapt(lines)
    head = model.next_sentence.kernel.numpy()
    model.compile(keras.optimizers.Adam(0.005))
    model.fit(model.dataset(lines, 4, 16), epochs=40, verbose=0)
    assert not np.array_equal(model.next_sentence.kernel, head)

    dataset = model.dataset(lines[:20], 64, 9, shuffle=False)
    ((inputs, labels),) = dataset.as_numpy_iterator()
    all_logits = model({key: inputs[key] for key in ("ids", "padding_mask", "segments")})
    logits = tf.gather(all_logits, inputs["positions"], batch_dims=1)[labels != IGNORE]
    expected = tf.nn.sparse_softmax_cross_entropy_with_logits(labels[labels != IGNORE], logits)
    assert evaluate(model, dataset)["loss"] == pytest.approx(np.mean(expected), rel=1e-5)
    assert model.measure(lines).perplexity < 6

    texts = ["one [MASK] three", "[MASK] five [MASK]", "two " * 30 + "[MASK]"]
    candidates = model.fill_mask(texts, top_k=2)
    assert [[candidate.mask for candidate in row] for row in candidates] == [
        [0, 0],
        [0, 0, 1, 1],
        [0, 0],
    ]
    with pytest.raises(ValueError, match=r"text 1 has no \[MASK\]"):
        model.fill_mask([texts[0], "one"])
    model.save(tmp_path / "model.keras")
    model_directory = tf_nlm.zoo.save(model, tmp_path / "folder")
    for loaded in (
        keras.saving.load_model(tmp_path / "model.keras"),
        tf_nlm.zoo.load(model_directory),
    ):
        assert loaded.fill_mask(texts, top_k=2) == candidates
        assert loaded.head.table is loaded.network.embedding.embeddings

    export = tf_nlm.serving.export(model, tmp_path / "export", candidates=2)
    assert_builtin_ops(export)
    result = serve(export, "serving_default", texts)
    assert result["status"] == ["ok", "needs exactly one [MASK]", "ok"]
    assert result["tokens"][4:] == [x.token for x in model.fill_mask(texts[2:], top_k=2)[0]]
    assert result["tokens"][:2] == [candidate.token for candidate in candidates[0]]
    vectors = np.float32(serve(export, "embed", texts[:2])["embedding"])
    np.testing.assert_allclose(vectors, model.embed(texts[:2]).ravel(), atol=1e-5)


def test_bidirectional_language_model_learns_saves_and_exports(lines, tmp_path, serve):
    network = models.ELMo(16, 24, 2, 4, [8, 24], num_highways=1, dropout=0.0)
    model = tasks.BidirectionalLanguageModel(network, text.SpellingTokenizer.train(lines))
    before, after = model(model.inputs(["A dog sat on", "A cat sat on"])).numpy()
    is_changed = np.abs(before - after).max(axis=-1) > 1e-6
    assert is_changed.T.tolist() == [[False] * 2 + [True] * 4, [True] * 3 + [False] * 3]

    model.adapt(lines)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(model.dataset(lines, 8, 12), epochs=10, verbose=0)
    result = model.measure(lines)
    assert result.tokens == len(model.tokenizer.encode_stream(lines))
    assert max(result.forward_perplexity, result.backward_perplexity) < 2
    keras_perplexity = evaluate(model, model.dataset(lines, shuffle=False))["perplexity"]
    assert keras_perplexity == pytest.approx(result.perplexity, rel=1e-4)

    texts = ["", "My aunt's cat sleeps."]
    loaded = tf_nlm.zoo.load(tf_nlm.zoo.save(model, tmp_path / "folder"))
    np.testing.assert_array_equal(loaded.embed(texts), model.embed(texts))
    served = serve(tf_nlm.serving.export(model, tmp_path / "export"), "serving_default", texts)
    np.testing.assert_allclose(
        np.float32(served["embedding"]), model.embed(texts).ravel(), atol=1e-5
    )
