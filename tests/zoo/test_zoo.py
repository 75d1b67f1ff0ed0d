import gzip
import hashlib
import json
import re
import shutil
from collections import Counter

import keras
import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import ROOT, create_language_model, run_python
from tf_nlm import zoo
from tf_nlm.zoo import weights


@keras.saving.register_keras_serializable("tests")
class Bigram(tf_nlm.models.CausalNetwork):
    def __init__(self, width=8, **kwargs):
        super().__init__(width, **kwargs)
        self.dense = keras.layers.Dense(width, "tanh")

    def initial_state(self, batch_size):
        return []

    def call(self, ids, state, padding_mask=None, training=False):
        return self.dense(self.embedding(ids)), []


@pytest.fixture
def model_directory(trained, tmp_path):
    return zoo.save(trained, tmp_path / "mine")


def edit_manifest(model_directory, change):
    manifest = json.loads((model_directory / "manifest.json").read_text())
    change(manifest)
    (model_directory / "manifest.json").write_text(json.dumps(manifest))


# Upper bounds on test perplexity. Other entries have the bound of the Elman network.
MAX_PERPLEXITIES = {
    "rnnlm-ptb": 105,
    "ngram-ptb": 143,
    "fnnlm-ptb": 130,
    "rhn-ptb": 85,
    "transformer-ptb": 90,
    "lstm-ptb": 78.4,
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "rnnlm-ptb" else pytest.param(name, marks=pytest.mark.slow)
        for name in zoo.list("*-ptb")
    ],
)
@pytest.mark.dataset
def test_ptb_entry_matches_published_score(name):
    lm = zoo.load(name)
    result = lm.measure(tf_nlm.data.load("ptb", "test"))
    assert (result.tokens, result.oov) == (82_430, 4_794)
    assert result.perplexity <= MAX_PERPLEXITIES.get(name, 105)
    assert result.perplexity == pytest.approx(zoo.info(name).scores["test"]["perplexity"], rel=1e-4)
    for page in (zoo.registry.BUNDLED_DIRECTORY / name / "README.md", ROOT / "docs/treebank.md"):
        assert f"| {result.perplexity:.1f} |" in page.read_text()
    assert lm.gradient == "exact"
    assert {weight.dtype for weight in lm.trainable_weights} <= {"float32"}


def test_bundled_entries_stay_within_size_limits():
    mebibytes = Counter()
    for path in zoo.registry.BUNDLED_DIRECTORY.glob("*/*"):
        group = re.search("ptb|multi30k|flickr8k|$", path.parent.name)[0]
        mebibytes[group.replace("flickr8k", "multi30k")] += path.stat().st_size / 2**20
    assert mebibytes["ptb"] < 29
    assert mebibytes["multi30k"] < 11
    assert mebibytes[""] < 10


def test_rnnlm_scores_english_above_shuffled_and_random_words(rnnlm):
    english, *others = rnnlm.score(
        [
            "The company said it would sell the unit.",
            "Unit the it sell company would said the.",
            "Xq zzv qqj wvx kkq zjx vvq qzz.",
        ]
    )
    assert english > max(others) + 10


@pytest.mark.dataset
def test_loaded_entry_supports_fit_and_evaluate():
    lm, lines = zoo.load("rnnlm-ptb"), list(tf_nlm.data.load("ptb", "valid"))[:600]
    dataset, exact = lm.dataset(lines, batch_size=8), lm.perplexity(lines)
    lm.compile(optimizer="adam")
    assert lm.evaluate(dataset, return_dict=True, verbose=0)["perplexity"] == pytest.approx(
        exact, rel=0.02
    )
    lm.fit(dataset, verbose=0)
    assert lm.perplexity(lines) < 0.9 * exact


def test_save_is_lossless(trained, model_directory):
    loaded = zoo.load(str(model_directory))
    for actual, expected in zip(loaded.get_weights(), trained.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert loaded.tokenizer.get_config() == trained.tokenizer.get_config()
    assert loaded.head.table is loaded.network.embedding.embeddings


def test_save_preserves_edge_case_tokens_in_c_locale(tmp_path):
    vocabulary = ["<eos>", "<unk>", "\n", "\r", "\u2028", "é", "中", " ", '"']
    lm = tf_nlm.tasks.LanguageModel(
        tf_nlm.models.RNN(width=2), tf_nlm.text.WordTokenizer(vocabulary)
    )
    zoo.save(lm, tmp_path / "a")
    code = """
import sys, keras, tf_nlm
tf_nlm.zoo.load(sys.argv[1] + "/a").save(sys.argv[1] + "/b.keras")
tf_nlm.zoo.save(keras.saving.load_model(sys.argv[1] + "/b.keras"), sys.argv[1] + "/c")
"""
    run_python(code, tmp_path, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert list(zoo.load(tmp_path / "c").tokenizer.vocabulary) == vocabulary


def test_custom_network_trains_saves_and_exports(lines, tmp_path):
    lm = tf_nlm.tasks.LanguageModel(Bigram(), tf_nlm.text.WordTokenizer.train(lines))
    lm.compile(keras.optimizers.Adam(0.05))
    lm.fit(lm.dataset(lines, 4, 8), epochs=3, verbose=0)
    loaded = zoo.load(zoo.save(lm, tmp_path / "bigram"))
    assert loaded.perplexity(lines) == lm.perplexity(lines) < 3
    assert loaded.generate(["sat"], num_beams=2, max_new_tokens=3) == ["on the mat"]
    assert (tf_nlm.serving.export(loaded, tmp_path / "export") / "saved_model.pb").exists()


def test_quantize_weights_rounds_to_nearest_step():
    table = (
        np.random.default_rng(0).normal(size=(10_000, 100)).astype("f")
        * np.arange(10_000, dtype="f")[:, None]
    )
    quantized = weights.quantize_weights({"table": table, "bias": table[1]})
    assert (quantized["table"].dtype, quantized["bias"].dtype) == ("int8", "float16")
    error = np.abs(weights.dequantize_weights(quantized)["table"] - table)
    assert (error <= np.abs(table).max(axis=1, keepdims=True) / 253.9).all()


def test_list_includes_entries_from_environment_variable(model_directory, monkeypatch):
    assert "rnnlm-ptb" in zoo.list("*-ptb")
    assert zoo.list("m*") == []
    monkeypatch.setenv("TF_NLM_ZOO", str(model_directory.parent))
    assert zoo.list("m*") == ["mine"]
    assert zoo.load("mine").count_params() == zoo.info("mine").parameters


def test_load_error_explains_invalid_name(model_directory, monkeypatch):
    with pytest.raises(ValueError, match="did you mean 'rnnlm-ptb'"):
        zoo.load("rnn-ptb")
    with pytest.raises(FileNotFoundError, match="no such directory"):
        zoo.load("runs/nothing")
    with pytest.raises(FileNotFoundError, match="not a model directory"):
        zoo.load(model_directory.parent)
    monkeypatch.chdir(model_directory.parent)
    model_directory.rename("rnnlm-ptb")
    with pytest.raises(ValueError, match="both a zoo entry and a directory"):
        zoo.load("rnnlm-ptb")
    assert zoo.info("./rnnlm-ptb").network["cell"] == "lstm"


@pytest.mark.parametrize("name", ["weights.safetensors", "tokenizer.json", "manifest.json"])
def test_load_error_names_corrupt_or_missing_file(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        zoo.load(model_directory)
    (model_directory / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        zoo.load(model_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "format version 2"),
        (lambda m: m["network"].update(width=17), "does not fit the network"),
        (lambda m: m["network"].update(num_layers=1), "missing in the network"),
        (lambda m: m["network"].update(name="os.system"), "unknown network"),
        (lambda m: m["network"].update(cell={"class_name": "Lambda"}), "must be a number"),
        (lambda m: m["network"].update(activity_regularizer="l2"), "unknown option"),
    ],
)
def test_load_rejects_invalid_manifest(model_directory, change, message):
    edit_manifest(model_directory, change)
    with pytest.raises(ValueError, match=message):
        zoo.load(model_directory)


def test_save_replaces_model_only_with_overwrite(lm, model_directory):
    (model_directory / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="holds a model"):
        zoo.save(lm, model_directory)
    with pytest.raises(FileExistsError, match="not a model directory"):
        zoo.save(lm, model_directory.parent, overwrite=True)
    zoo.save(lm, model_directory, overwrite=True)
    assert zoo.info(model_directory).network["cell"] == "elman"
    assert (model_directory / "notes.txt").read_text() == "mine"
    assert list(model_directory.parent.iterdir()) == [model_directory]


def test_save_failure_leaves_directory_unchanged(lines, model_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    for target in (model_directory, model_directory.with_name("new")):
        with pytest.raises(OSError, match="No space"):
            zoo.save(create_language_model(lines), target, overwrite=True)
    assert list(model_directory.parent.iterdir()) == [model_directory]
    assert zoo.load(model_directory).network.get_config()["cell"] == "lstm"


def test_saved_model_is_exported_once_for_each_model(lm, model_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NLM_CACHE", str(tmp_path / "cache"))
    path = zoo.saved_model(model_directory)
    assert (path / "saved_model.pb").exists()
    assert zoo.saved_model(shutil.copytree(model_directory, tmp_path / "copy")) == path
    assert zoo.saved_model(zoo.save(lm, model_directory, overwrite=True)) != path


@pytest.mark.dataset
def test_tagger_matches_published_score():
    name = "bilstm-ner-wikigold"
    result = zoo.load(name).measure(*zip(*tf_nlm.data.load("wikigold", "test"), strict=True))
    assert 0.55 <= result.f1 == pytest.approx(zoo.info(name).scores["test"]["f1"], abs=0.002)
    for page in (zoo.registry.BUNDLED_DIRECTORY / name / "README.md", ROOT / "docs/fine-tuning.md"):
        assert f"| {result.f1:.3f} |" in page.read_text()


@pytest.mark.slow
@pytest.mark.dataset
def test_elmo_matches_published_score():
    name = "elmo-wikitext2"
    result = zoo.load(name).measure(tf_nlm.data.load("wikitext2", "valid"))
    assert result.tokens == 217_646
    assert result.perplexity == pytest.approx(zoo.info(name).scores["valid"]["perplexity"], 1e-4)
    card = (zoo.registry.BUNDLED_DIRECTORY / name / "README.md").read_text()
    assert f"| {result.forward_perplexity:.1f} | {result.backward_perplexity:.1f} |" in card


def test_load_rejects_name_of_both_entry_and_hugging_face_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2/config.json").write_text("{}")
    with pytest.raises(ValueError, match="both a zoo entry and a directory"):
        zoo.load("gpt2")


def test_load_names_the_hub_prefix_for_a_repository_name():
    with pytest.raises(FileNotFoundError, match=r"write hf://owner/bert-1\.0@main"):
        zoo.load("owner/bert-1.0@main")
    with pytest.raises(FileNotFoundError, match=r"no such directory$"):
        zoo.load("./missing")


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 100_000, "is nested more than 32 levels"),
        ('{"a":' * 500 + "1" + "}" * 500, "is nested more than 32 levels"),
        ("[1]", "is damaged"),
        ('{"words": 1}', "is damaged"),
    ],
    ids=["unclosed", "deep", "list", "unknown_key"],
)
def test_load_names_a_malformed_json_file(model_directory, cli, name, content, message):
    checksum = hashlib.sha256(content.encode()).hexdigest()
    edit_manifest(model_directory, lambda manifest: manifest["checksums"].update({name: checksum}))
    (model_directory / name).write_text(content)
    (line,) = cli("score", model_directory, "a", status=2).err.splitlines()
    assert f"{name} {message}" in line


ARPA = """A comment

\\data\\
ngram 1=3
ngram 2=1

\\1-grams:
-0.5 </s>
-99 <s> -0.1
-0.4 lake -0.2

\\2-grams:
-0.3 <s> lake

\\end\\
"""


@pytest.mark.parametrize("name", ["a.lm", "a.lm.gz", "a.arpabo", "a", "a.txt", "a.3gram.gz"])
@pytest.mark.parametrize(
    "text",
    [ARPA, "\ufeff" + ARPA.removeprefix("A comment\n\n").replace("\n", "\r\n")],
    ids=["comment", "bom_and_crlf"],
)
def test_load_recognizes_arpa_by_its_header(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert zoo.load(name).score(["lake"])[0] == pytest.approx(-np.log(10), rel=1e-5)


def test_load_reads_vectors_for_a_word_that_equals_the_arpa_header(tmp_path):
    (tmp_path / "a.txt").write_text("\\data\\ 1 2\nlake 3 4\n")
    assert zoo.load(tmp_path / "a.txt")["lake"].tolist() == [3, 4]


def test_save_writes_arpa_to_an_lm_name_only_for_an_ngram_model(lm, tmp_path):
    (tmp_path / "source").write_text(ARPA)
    saved = zoo.save(zoo.load(tmp_path / "source"), (tmp_path / "ngram.lm").as_uri())
    assert "\\data\\" in saved.read_text().splitlines()
    assert zoo.load(saved.as_uri()).score(["lake"])[0] == pytest.approx(-np.log(10), rel=1e-5)
    assert zoo.save(lm, tmp_path / "neural.lm").is_dir()
    assert zoo.load(tmp_path / "neural.lm").count_params() == lm.count_params()
