"""Recipes and commands for the tasks beyond the language model."""

import json

import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import create_classification_examples, create_tagging_examples
from tests.helpers.training import interrupt_at
from tf_nlm.training import load_recipe, train

TRANSFORMER = {"width": 16, "num_layers": 1, "num_heads": 2, "max_length": 32, "epochs": 1}
PRETRAINING = {
    "gpt-wikitext2": {**TRANSFORMER, "vocabulary_size": 300, "sequence_length": 16},
    "bert-wikitext2": {
        **TRANSFORMER,
        "vocabulary_size": 150,
        "next_sentence": True,
        "sequence_length": 16,
    },
    "elmo-wikitext2": {
        "width": 8,
        "cell_width": 8,
        "network.num_layers": 1,
        "filters": [4, 4],
        "epochs": 1,
    },
}
CORPUS = [
    *(text for text, _ in create_classification_examples(60)),
    *(" ".join(words) for words, _ in create_tagging_examples(60)),
]


@pytest.fixture
def cli(cli):
    def run_cli(*arguments, status=0):
        output = cli(*arguments, status=status)
        return (output.err if status else output.out).splitlines()

    return run_cli


def test_classifier_trains_from_sorted_csv(cli, tmp_path):
    rows = sorted(f"{label};{text}" for text, label in create_classification_examples(120))
    (file := tmp_path / "reviews.csv").write_text("\n".join(["Stars;Opinion", *rows]))
    columns = ["--text-column", "Opinion", "--label-column", "Stars"]
    output_directory = tmp_path / "out"
    output_lines = cli(
        "train", "bilstm-sst2", "--train", file, "--out", output_directory, "--epochs", 3, *columns
    )
    assert output_lines[1] == "valid accuracy 1.0000, texts 6"
    assert cli("classify", output_directory, "so dull", "so great") == ["bad", "good"]
    assert sum(
        json.loads(*cli("classify", output_directory, "so", "--json")).values()
    ) == pytest.approx(1)
    assert json.loads(*cli("evaluate", output_directory, file, "--json", *columns)) == {
        "accuracy": 1,
        "texts": 120,
    }
    assert np.loadtxt(cli("embed", output_directory, "a", "", "b")).shape == (3, 128)
    assert "names the columns" in cli("evaluate", output_directory, file, status=2)[0]
    assert (
        "Classifier, which has no generate" in cli("generate", output_directory, "a", status=2)[0]
    )


def test_tagger_from_conll_resumes_to_same_weights(cli, tmp_path, monkeypatch):
    sentences = (
        "".join(map("{} {}\n".format, *example)) for example in create_tagging_examples(40)
    )
    (file := tmp_path / "names.conll").write_text("\n".join(sentences))
    command = ["train", "bilstm-ner-wikigold", "--train", file, "--epochs", 6, "--batch-size", 4]
    cli(*command, "--out", tmp_path / "whole")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 13)
        cli(*command, "--out", tmp_path / "out", "--save-every", 0, status=130)
    cli(*command, "--out", tmp_path / "out")
    assert (
        tf_nlm.zoo.info(tmp_path / "out").checksums == tf_nlm.zoo.info(tmp_path / "whole").checksums
    )
    results = map(json.loads, cli("tag", tmp_path / "out", "Bob saw Oslo", ""))
    assert [[entity["text"] for entity in entities] for entities in results] == [
        ["Bob", "Oslo"],
        [],
    ]


@pytest.mark.parametrize(
    "name",
    ["bert-wikitext2", *(pytest.param(x, marks=pytest.mark.slow) for x in list(PRETRAINING)[::2])],
)
def test_pretrained_model_can_be_fine_tuned(name, tmp_path):
    pretrained_directory, options = tmp_path / "start", {"quiet": True}
    first = train(name, pretrained_directory, train=CORPUS, overrides=PRETRAINING[name], **options)
    overrides = {"epochs": 1, "sequence_length": 16, "learning_rate": 1e-7}
    continued = train(
        name,
        tmp_path / "more",
        train=CORPUS,
        init=pretrained_directory,
        overrides=overrides,
        **options,
    )
    assert continued.scores["valid"] == pytest.approx(first.scores["valid"], rel=1e-3)
    assert continued.checksums != first.checksums

    overrides = {"epochs": 1, "task.frozen": True}
    output_directory = tmp_path / "frozen"
    train(
        "bert-sst2",
        output_directory,
        train=create_classification_examples(40),
        init=pretrained_directory,
        overrides=overrides,
        **options,
    )
    before, after = (
        tf_nlm.zoo.load(directory).get_stored_weights()
        for directory in (pretrained_directory, output_directory)
    )
    for key in (key for key in after if not key.startswith(("task.", "mix."))):
        np.testing.assert_array_equal(after[key], before[key])
    assert load_recipe(output_directory).network == {
        k: x for k, x in first.network.items() if x is not None
    }
    with pytest.raises(ValueError, match="the recipe is for a LanguageModel"):
        train("rnnlm-ptb", tmp_path / "wrong", train=CORPUS, init=output_directory, **options)


@pytest.mark.network
def test_generate_command_escapes_newlines_only_for_multiple_prompts(cli, monkeypatch):
    lm = tf_nlm.zoo.load("distilgpt2")
    monkeypatch.setattr(tf_nlm.zoo, "load", lambda _: lm)
    (text,) = lm.generate(["The end.\n"], 6)
    command = ["generate", "distilgpt2", "--max-new-tokens", 6, "The end.\n"]
    assert "\n" in text
    assert cli(*command) == text.split("\n")
    assert cli(*command, "The end.\n") == [text.replace("\n", "\\n")] * 2
