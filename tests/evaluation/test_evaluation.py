"""Interpolation, the neural cache and dynamic evaluation."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import compute_log_probs
from tf_nlm.cli import main
from tf_nlm.evaluation import DynamicEvaluation, Interpolation, NeuralCache, neural_cache

OUT_OF_DOMAIN_LINES = ["mat ate The figs man"] * 30


@pytest.fixture(scope="module")
def ngram(trained, lines):
    """An n-gram model with the vocabulary of `trained` in reverse id order."""
    tokenizer = tf_nlm.text.WordTokenizer(trained.tokenizer.vocabulary[::-1])
    lm = tf_nlm.tasks.LanguageModel(tf_nlm.models.NGram(2), tokenizer)
    lm.adapt(lines[:9] + OUT_OF_DOMAIN_LINES[:2])
    return lm


@pytest.fixture(scope="module", params=["mix", "cache", "dynamic"])
def adapted(request, trained, ngram, lines):
    if request.param == "mix":
        return Interpolation([trained, ngram])
    if request.param == "cache":
        return NeuralCache(trained, size=12)
    return DynamicEvaluation(trained, lines, learning_rate=0.01, segment=3)


def test_scorer_is_normalized_and_causal(adapted):
    stream = adapted.tokenizer.encode_stream(OUT_OF_DOMAIN_LINES[:2])
    words = range(adapted.tokenizer.vocabulary_size)
    results = np.stack([adapted.log_probs(np.int32([*stream[:7], w, *stream[8:]])) for w in words])
    assert np.exp(results[:, 7]).sum() == pytest.approx(1, rel=1e-4)
    np.testing.assert_allclose(results[:, :7], results[[0] * len(words), :7], rtol=1e-6)


def test_scorer_lowers_perplexity_deterministically_without_changing_model(adapted, trained):
    weights, static_perplexity = trained.get_weights(), trained.perplexity(OUT_OF_DOMAIN_LINES)
    first = adapted.perplexity(OUT_OF_DOMAIN_LINES)
    assert first < static_perplexity / 2
    assert adapted.perplexity(iter(OUT_OF_DOMAIN_LINES)) == first
    assert all(map(np.array_equal, weights, trained.get_weights()))


def test_interpolation_mixes_probabilities_and_fits_weights(trained, ngram, lines):
    text = lines[20:40] + OUT_OF_DOMAIN_LINES[:1]
    probs = [
        np.exp(compute_log_probs(m, m.tokenizer.encode_stream(text))) for m in (trained, ngram)
    ]

    def compute_perplexity(weight):
        return np.exp(-np.log(weight * probs[0] + (1 - weight) * probs[1]).mean())

    interpolation = Interpolation([trained, ngram], [3, 1])
    assert interpolation.perplexity(text) == pytest.approx(compute_perplexity(0.75), rel=1e-5)
    best_weight = min(np.linspace(0, 1, 501), key=compute_perplexity)
    assert 0 < best_weight < 1
    assert interpolation.fit(text).weights == pytest.approx(
        [best_weight, 1 - best_weight], abs=0.003
    )


def test_neural_cache_matches_reference_across_windows(trained, lines, monkeypatch):
    monkeypatch.setattr(tf_nlm.inference.causal_lm, "RECURRENT_WINDOW_LENGTH", 11)
    monkeypatch.setattr(neural_cache, "QUERY_BATCH_SIZE", 4)
    stream = trained.tokenizer.encode_stream(lines[:6])
    hidden, _ = trained.network(np.int32([[0, *stream[:-1]]]), trained.network.initial_state(1))
    hidden = tf.math.l2_normalize(hidden[0], axis=1).numpy()
    expected = np.exp(compute_log_probs(trained, stream))
    for t in range(1, len(stream)):
        cached = slice(max(0, t - 15), t)
        attention = tf.nn.softmax(5 * hidden[cached] @ hidden[t]).numpy()
        expected[t] = 0.7 * expected[t] + 0.3 * attention[stream[cached] == stream[t]].sum()
    actual = NeuralCache(trained, size=15, sharpness=5, weight=0.3).log_probs(stream)
    np.testing.assert_allclose(np.exp(actual), expected, rtol=1e-4)


def test_neural_cache_fit_gives_high_weight_only_on_repetitive_text(trained, lines):
    assert NeuralCache(trained).fit(OUT_OF_DOMAIN_LINES).weight > 0.8
    assert NeuralCache(trained, size=3).fit(lines).weight < 0.05


def test_dynamic_evaluation_with_zero_learning_rate_matches_static_score(trained, lines):
    stream = trained.tokenizer.encode_stream(OUT_OF_DOMAIN_LINES[:3])
    dynamic = DynamicEvaluation(trained, lines, learning_rate=0.0, segment=4)
    np.testing.assert_allclose(dynamic.log_probs(stream), trained.log_probs(stream), rtol=1e-4)
    dynamic.learning_rate = 1e-4
    assert dynamic.fit(OUT_OF_DOMAIN_LINES).learning_rate == 2e-4


def test_scorers_reject_incompatible_arguments(trained, ngram, rnnlm, lines):
    with pytest.raises(ValueError, match="share a vocabulary"):
        Interpolation([trained, rnnlm])
    with pytest.raises(ValueError, match="weights must be"):
        Interpolation([trained, ngram], [1, -1])
    with pytest.raises(ValueError, match="hidden states"):
        NeuralCache(ngram)
    with pytest.raises(ValueError, match="trainable weights"):
        DynamicEvaluation(ngram, lines)


def test_evaluate_command_reports_static_and_adapted_perplexity(trained, ngram, text_file, capsys):
    directory = text_file.parent
    for name in ("test", "valid"):
        (directory / name).write_text("\n".join(OUT_OF_DOMAIN_LINES))
    first, second = (tf_nlm.zoo.save(lm, directory / lm.name) for lm in (trained, ngram))
    command = ["evaluate", first, directory / "test", "--json", "--mix", second, "--cache"]
    for invalid_options in ([], ["--valid", directory / "test"]):
        assert main(list(map(str, command + invalid_options))) == 2
    assert (
        main(list(map(str, [*command, "--valid", directory / "valid", "--dynamic", text_file])))
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["perplexity"] == pytest.approx(trained.perplexity(OUT_OF_DOMAIN_LINES))
    assert result["adapted_perplexity"] < 3
