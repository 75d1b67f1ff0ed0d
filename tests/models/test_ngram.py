"""N-gram estimation, and ARPA files compared with KenLM."""

import collections
import gzip
import math
import os
from pathlib import Path

import kenlm
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import compute_log_probs, evaluate, get_graph_nodes, read_export
from tf_nlm import zoo
from tf_nlm.cli import main
from tf_nlm.text.pretokenizers import PRETOKENIZERS
from tf_nlm.zoo.arpa import read_arpa, write_arpa

ARPA = Path(os.environ.get("TF_NLM_DATA", "")) / "formats/arpa"
BIGRAMS = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-0.9\t</s>
-99\t<s>\t-0.5
-2\t<unk>
-0.8\tred\t-0.25
-0.7\twine\t-0.125

\\2-grams:
-0.1\t<s> red
-0.2\tred wine
-0.4\twine </s>

\\end\\
"""
BIGRAM_TEXTS, BIGRAM_LOG10_SCORES = ["red wine", "wine red"], [-0.7, -3.275]
RAW_TEXTS = ["The cat sat on the mat.", "My aunt's dog ate 12 figs, twice!", "said 你好。 Zebra"]


def estimate_model(lines, *options, conventions="natural"):
    tokenizer = tf_nlm.text.WordTokenizer.train(lines, 10**6, conventions)
    lm = tf_nlm.tasks.LanguageModel(tf_nlm.models.NGram(*options), tokenizer)
    lm.adapt(lines)
    return lm


def assert_scores_match_kenlm(lm, path, sentences):
    reference = kenlm.Model(str(path))
    expected = [score for text in sentences for score, *_ in reference.full_scores(text)]
    actual = lm.log_probs(lm.tokenizer.encode_stream(sentences)) / math.log(10)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.fixture(scope="module")
def treebank():
    return list(tf_nlm.data.load("ptb", "valid"))


@pytest.mark.parametrize("smoothing", ["kneser_ney", "none"])
@pytest.mark.parametrize("order", [1, 2, 4, 30])
def test_ngram_probabilities_sum_to_one_and_loss_matches_logits(lines, order, smoothing):
    lm = estimate_model(lines, order, smoothing)
    random_ids = np.random.default_rng(0).integers(lm.tokenizer.vocabulary_size, size=60)
    stream = np.int32([*lm.tokenizer.encode_stream(lines[:5]), *random_ids])
    np.testing.assert_allclose(np.exp(lm(stream[None])).sum(axis=-1), 1, rtol=1e-5)
    np.testing.assert_allclose(lm.log_probs(stream), compute_log_probs(lm, stream), atol=1e-5)
    assert np.isfinite(lm.score(["zebra", "figs The"])).all() == (smoothing == "kneser_ney")


@pytest.mark.dataset
def test_maximum_likelihood_is_relative_frequency(treebank):
    lines = treebank[:300]
    sentences = [["<s>", "<s>", *line.split(), "</s>"] for line in lines]
    trigrams = [tuple(words[i : i + 3]) for words in sentences for i in range(len(words) - 2)]
    counts, totals = collections.Counter(trigrams), collections.Counter(x[:2] for x in trigrams)
    lm = estimate_model(lines, 3, "none", conventions="spaces")
    np.testing.assert_allclose(
        np.exp(lm.log_probs(lm.tokenizer.encode_stream(lines))),
        [counts[x] / totals[x[:2]] for x in trigrams],
        rtol=1e-5,
    )


@pytest.mark.dataset
def test_kneser_ney_matches_kenlm_estimate():
    lm = estimate_model(["a a b a", "b a a b"], 3, conventions="spaces")
    assert_scores_match_kenlm(lm, ARPA / "toy0.arpa", ["a", "b b a", "a a a b", "c a b a", "b a a"])


@pytest.mark.dataset
def test_zoo_ngram_is_estimated_once_and_matches_published_perplexity(monkeypatch, tmp_path):
    monkeypatch.setenv("TF_NLM_CACHE", str(tmp_path))
    estimated_model = zoo.load("ngram-ptb")
    monkeypatch.setattr(tf_nlm.models.NGram, "adapt", None)
    test, recorded_scores = tf_nlm.data.load("ptb", "test"), zoo.info("ngram-ptb").scores["test"]
    for lm in (estimated_model, zoo.load("ngram-ptb")):
        assert lm.perplexity(test) == pytest.approx(recorded_scores["perplexity"], rel=1e-5)
    assert recorded_scores["perplexity"] == pytest.approx(141.2, abs=0.1)


def test_ngram_evaluates_generates_saves_and_exports(lines, tmp_path, monkeypatch):
    lm = estimate_model(lines, 3, "none")
    texts = ["My aunt sat", "A dog ate 12", "figs cat", lines[0]]
    scores, continuations = lm.score(texts), lm.generate(texts, num_beams=2)
    assert continuations[:2] == ["on the mat.", "figs, twice!"]
    expected_perplexity = lm.perplexity(lines)
    monkeypatch.setattr(tf_nlm.inference.causal_lm, "RECURRENT_WINDOW_LENGTH", 3)
    assert lm.perplexity(lines) == pytest.approx(expected_perplexity)
    lm.compile()
    assert evaluate(lm, lm.dataset(lines, 1, 7))["perplexity"] == pytest.approx(
        expected_perplexity, rel=1e-5
    )

    lm.save(tmp_path / "lm.keras")
    directory = zoo.save(lm, tmp_path / "model")
    for loaded in (keras.saving.load_model(tmp_path / "lm.keras"), zoo.load(directory)):
        np.testing.assert_array_equal(loaded.score(texts), scores)

    export = tf_nlm.serving.export(lm, tmp_path / "export", num_beams=2)
    assert not [
        n for n in get_graph_nodes(read_export(export).graph_def) if n.op.startswith("TfNlm")
    ]
    served = tf.saved_model.load(export)
    log_probs = served.signatures["serving_default"](tf.constant(texts))["log_prob"]
    np.testing.assert_allclose(log_probs, np.maximum(scores, np.finfo("f").min), rtol=1e-6)
    generated = served.signatures["generate"](tf.constant(texts))["text"].numpy()
    assert [text.decode() for text in generated] == continuations


def test_ngram_is_uniform_before_adapt_and_adapts_only_once(lines):
    tokenizer = tf_nlm.text.WordTokenizer.train(lines)
    lm = tf_nlm.tasks.LanguageModel(tf_nlm.models.NGram(3), tokenizer)
    assert lm.perplexity(lines) == pytest.approx(tokenizer.vocabulary_size)
    lm.adapt(lines)
    assert lm.perplexity(lines) < 2
    with pytest.raises(ValueError, match="counts already"):
        lm.adapt(lines)
    with pytest.raises(ValueError, match="adapt"):
        lm.fit(lm.dataset(lines))


@pytest.mark.parametrize("name", ["test", "test_nounk", "toy0", "toy1"])
@pytest.mark.dataset
def test_arpa_scores_match_kenlm_before_and_after_round_trip(name, tmp_path):
    path = ARPA / f"{name}.arpa"
    lm, choose = zoo.load(path), np.random.default_rng(0).choice
    ngrams = [line.split("\t")[1].split() for line in path.read_text().splitlines() if "\t" in line]
    phrases = [" ".join(word for word in words if not word.endswith("s>")) for words in ngrams]
    sentences = [" ".join(choose([*filter(None, phrases), "zebra"], 3)) for _ in range(300)]
    assert_scores_match_kenlm(lm, path, sentences)
    assert_scores_match_kenlm(lm, zoo.save(lm, tmp_path / "again.arpa"), sentences)


@pytest.mark.dataset
def test_saved_arpa_file_loads_in_kenlm(treebank, tmp_path):
    lm = estimate_model(treebank[:2000], 4, conventions="spaces")
    path = zoo.save(lm, tmp_path / "ours.arpa")
    assert_scores_match_kenlm(lm, path, treebank[1900:2300])
    compressed_path = zoo.save(lm, tmp_path / "ours.arpa.gz")
    assert gzip.decompress(compressed_path.read_bytes()) == path.read_bytes()
    assert_scores_match_kenlm(zoo.load(compressed_path), path, treebank[1900:2300])
    with pytest.raises(FileExistsError):
        zoo.save(lm, path)


@pytest.mark.dataset
def test_read_arpa_accepts_bom_crlf_and_format_variants(tmp_path):
    text = (ARPA / "toy0.arpa").read_text().replace("\t", "  ").replace("\\data\\", "\\DATA\\ ")
    (tmp_path / "a.ARPA").write_bytes(
        f"My model\n\n{text}".replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert_scores_match_kenlm(zoo.load(tmp_path / "a.ARPA"), ARPA / "toy0.arpa", ["a b a", "b c"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", r"expected \\data\\, but the file ends"),
        ("\\end\\", "", r"expected \\end\\, but the file ends"),
        ("ngram 2=7", "ngram 2=8", "promises 8 2-grams, but there are 7"),
        ("-0.2984526\tb a", "-0.2984526\tb z", "line 16: the word 'z' is not among"),
        ("-0.2984526", "-0,2984526", "line 16: could not convert"),
        ("-0.2984526", "0.3", "line 16: a log probability must be at most 0"),
        ("-0.2984526", "nan", "line 16: a log probability must be at most 0"),
        ("-0.2984526\tb a", "-0.2984526\ta a", "line 16: this n-gram is listed twice"),
        ("\tb a a", "\tb b a", "line 24: this n-gram without its last word is missing"),
        ("\tb a a", "\tb", "line 24: expected a log probability, 3 words"),
        ("<s>", "c", "must include <s> and </s>"),
    ],
)
@pytest.mark.dataset
def test_corrupt_arpa_error_includes_line_number(tmp_path, old, new, message):
    (tmp_path / "a.arpa").write_text((ARPA / "toy0.arpa").read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        zoo.load(tmp_path / "a.arpa")


def test_write_arpa_unsupported_model_raises_value_error(lm, tmp_path):
    with pytest.raises(ValueError, match="only an n-gram model"):
        zoo.save(lm, tmp_path / "a.arpa")
    with pytest.raises(ValueError, match="no way to write the word '<s>'"):
        zoo.save(estimate_model(["a <s> b"], 2, conventions="spaces"), tmp_path / "a.arpa")
    assert not list(tmp_path.iterdir())


def test_cli_trains_exports_and_scores_ngram(text_file, capsys):
    output_directory, arpa = text_file.with_name("out"), text_file.with_name("out.arpa")
    commands = [
        ["train", "ngram-ptb", "--train", text_file, "--out", output_directory, "--set", "order=3"],
        ["export", output_directory, arpa],
        ["score", output_directory, "The cat sleeps ."],
        ["score", arpa, "The cat sleeps ."],
    ]
    assert [main(list(map(str, command))) for command in commands] == [0] * 4
    *_, model_output, arpa_output = capsys.readouterr().out.splitlines()
    assert model_output == arpa_output
    assert kenlm.Model(str(arpa)).order == 3


def read_arpa_text(directory, text, **options):
    (directory / "model.lm").write_text(text, encoding="utf-8")
    return read_arpa(directory / "model.lm", **options)


def assert_log10_scores(lm, texts, expected):
    np.testing.assert_allclose(lm.score(texts) / math.log(10), expected, rtol=1e-5)


@pytest.mark.parametrize("conventions", PRETOKENIZERS)
def test_arpa_round_trip_keeps_conventions_and_kenlm_reads_file(lines, conventions, tmp_path):
    lm = estimate_model(lines, 3, conventions=conventions)
    path = zoo.save(lm, tmp_path / "model.arpa")
    loaded = zoo.load(path)
    assert loaded.tokenizer.get_config() == lm.tokenizer.get_config()
    expected = lm.log_probs(lm.tokenizer.encode_stream(RAW_TEXTS))
    actual = loaded.log_probs(loaded.tokenizer.encode_stream(RAW_TEXTS))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    reference_model = kenlm.Model(str(path))
    reference_score = sum(
        reference_model.score(" ".join(lm.tokenizer.tokenize(text))) for text in RAW_TEXTS
    )
    assert reference_score * math.log(10) == pytest.approx(expected.sum(), rel=1e-5)


@pytest.mark.parametrize("name", ["BytePairTokenizer", "WordPieceTokenizer"])
def test_arpa_round_trip_keeps_subword_tokenizer(lines, name, tmp_path):
    tokenizer = getattr(tf_nlm.text, name).train(lines, 300)
    lm = tf_nlm.tasks.LanguageModel(tf_nlm.models.NGram(3), tokenizer)
    lm.adapt(lines)
    path = zoo.save(lm, tmp_path / "model.arpa")
    loaded = zoo.load(path)
    assert loaded.tokenizer.get_config() == tokenizer.get_config()
    np.testing.assert_allclose(loaded.score(RAW_TEXTS), lm.score(RAW_TEXTS), rtol=1e-6)
    assert kenlm.Model(str(path)).order == 3


def test_arpa_round_trip_keeps_zero_probabilities(lines, tmp_path):
    lm, texts = estimate_model(lines, 2, "none"), [lines[0], "cat The"]
    scores = zoo.load(zoo.save(lm, tmp_path / "model.arpa")).score(texts)
    np.testing.assert_allclose(scores, [lm.score(texts)[0], -np.inf], rtol=1e-6)


def test_read_arpa_conventions_override_stored_tokenizer(lines, tmp_path):
    path = write_arpa(estimate_model(lines, 2), tmp_path / "model.arpa")
    assert read_arpa(path, "spaces").tokenizer.conventions == "spaces"


def test_arpa_round_trip_keeps_word_with_no_break_space(tmp_path):
    lm = read_arpa_text(tmp_path, BIGRAMS.replace("red", "10\xa0000"))
    loaded = zoo.load(zoo.save(lm, tmp_path / "model.arpa"))
    assert loaded.tokenizer.vocabulary == ("<eos>", "<unk>", "10\xa0000", "wine")
    texts = [text.replace("red", "10\xa0000") for text in BIGRAM_TEXTS]
    assert_log10_scores(loaded, texts, BIGRAM_LOG10_SCORES)
    assert_scores_match_kenlm(loaded, tmp_path / "model.lm", [*texts, "wine\twine\xa0wine"])
    export = tf.saved_model.load(tf_nlm.serving.export(loaded, tmp_path / "export"))
    outputs = export.signatures["serving_default"](tf.constant(texts))
    np.testing.assert_allclose(outputs["log_prob"], loaded.score(texts), rtol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "Language model from a toolkit\nBeginning of data mark: \\data\\\n\n" + BIGRAMS,
        BIGRAMS.replace("s>", "S>").replace("<unk>", "<UNK>"),
        BIGRAMS.replace("1=5", "1=6").replace("-2\t<unk>", "-3\t<UNK>\n-2\t<unk>"),
        BIGRAMS.replace("1=5", "1=7").replace("-2\t", "-3\t<S>\n-3\t</S>\n-2\t"),
    ],
    ids=["preamble", "upper_case", "both_unknowns", "both_cases"],
)
def test_read_arpa_identifies_markers(tmp_path, text):
    lm = read_arpa_text(tmp_path, text)
    for model in (lm, zoo.load(zoo.save(lm, tmp_path / "model.arpa"))):
        assert_log10_scores(model, BIGRAM_TEXTS, BIGRAM_LOG10_SCORES)
        assert model.perplexity(["zebra"]) == pytest.approx(10 ** (3.4 / 2), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BIGRAMS.replace("wine", "<eos>"), "<eos> is reserved"),
        ('# tf_nlm.metadata {"tokenizer":\n' + BIGRAMS, "line 2: expected a JSON object"),
        ('# tf_nlm.metadata {"tokenizer":{"conventions":"x"}}\n' + BIGRAMS, "must be one of"),
        ('# tf_nlm.metadata {"tokenizer":{"vocabulary":["<eos>","<unk>"]}}\n' + BIGRAMS, "'red'"),
    ],
    ids=["reserved_word", "invalid_json", "unknown_conventions", "other_vocabulary"],
)
def test_read_arpa_rejects_invalid_tokenizer(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"model\.lm.*{message}"):
        read_arpa_text(tmp_path, text)


def test_arpa_functions_accept_file_uri_and_reject_remote_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lm, path = read_arpa_text(tmp_path, BIGRAMS), tmp_path / "my model.arpa"
    assert write_arpa(lm, path.as_uri()) == path
    assert_log10_scores(read_arpa(path.as_uri()), BIGRAM_TEXTS, BIGRAM_LOG10_SCORES)
    with pytest.raises(ValueError, match="gs://"):
        write_arpa(lm, "gs://bucket/model.arpa")
    assert {entry.name for entry in tmp_path.iterdir()} == {"model.lm", path.name}
