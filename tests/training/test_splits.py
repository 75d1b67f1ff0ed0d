"""The data splits of a run, and the recipe keys that control them."""

import pytest

from tf_nlm.cli.arguments import parse_arguments
from tf_nlm.data import read_lines
from tf_nlm.training import load_recipe
from tf_nlm.training.splits import DataSplits


def create_splits(tmp_path, recipe_name, content, *options, valid_content=None):
    (tmp_path / "train").write_text(content)
    (tmp_path / "valid").write_text(valid_content or "")
    overrides = dict(parse_arguments(["train", recipe_name, "--out", "unused", *options]).set)
    valid = read_lines(tmp_path / "valid") if valid_content else None
    recipe = load_recipe(recipe_name).with_overrides(overrides)
    return DataSplits.from_examples(recipe, read_lines(tmp_path / "train"), valid)


def test_describe_lists_labels_and_skipped_rows(tmp_path):
    content = "text,label\na,Good\n\nb,-1\nc,\nd,good\ne,good\nf,bad\n"
    assert create_splits(tmp_path, "bilstm-sst2", content, "--drop-labels", "-1").describe() == (
        "first example: 'a' -> 'good'\n"
        "labels (2): 'good' 3, 'bad' 1\n"
        "skipped: blank rows (1), rows with no label (1), rows with the dropped label '-1' (1)\n"
        "merged labels: 'Good' into 'good'"
    )


def test_describe_is_bounded_and_escaped(tmp_path):
    rows = (f'"\x1b{"a" * 5000}","\x1b\n{index}{"b" * 500}"\n' for index in range(300))
    description = create_splits(tmp_path, "bilstm-sst2", "text,label\n" + "".join(rows)).describe()
    assert len(description) < 4000
    assert [line.isprintable() for line in description.split("\n")] == [True, True]
    assert "labels (300)" in description


@pytest.mark.parametrize(
    ("recipe_name", "content", "options", "expected"),
    [
        ("rnnlm-ptb", "\none\ntwo\n", [], "'one'"),
        ("rnnlm-ptb", "id,body\n1,one\n2,two\n", ["--text-column", "body"], "'one'"),
        ("seq2seq-multi30k-de-en", "x;y\na;b\nc;d\n", ["--header", "true"], "'a' -> 'b'"),
        (
            "bilstm-ner-wikigold",
            "Ann B x\nLee I y\n\nGo B z\n",
            ["--set", "tag_column=2"],
            "'Ann/B-ENTITY Lee/I-ENTITY'\ntags (2): 'B-ENTITY' 2, 'I-ENTITY' 1",
        ),
    ],
)
def test_describe_shows_first_example(tmp_path, recipe_name, content, options, expected):
    splits = create_splits(tmp_path, recipe_name, content, *options)
    assert splits.describe() == f"first example: {expected}"


def test_splits_match_validation_labels_to_training_labels(tmp_path):
    contents = {"content": "text,label\na,good\n", "valid_content": "text,label\nb,GOOD\n"}
    splits = create_splits(tmp_path, "bilstm-sst2", **contents)
    assert splits.valid == [("b", "good")]
    assert splits.report.merged == {"GOOD": "good"}


def test_splits_rewrite_suffix_tags_from_python():
    sentences = [(["Ann", "Lee"], ["PER-B", "PER-I"])]
    splits = DataSplits.from_examples(load_recipe("bilstm-ner-wikigold"), sentences, sentences)
    assert splits.train == splits.valid == [(["Ann", "Lee"], ["B-PER", "I-PER"])]


def test_reader_keys_round_trip_through_toml(tmp_path):
    base = load_recipe("bilstm-sst2")
    recipe = base.with_overrides({"drop_labels": [-1, "1,000"], "header": False, "delimiter": "\t"})
    (tmp_path / "a.toml").write_text(recipe.to_toml())
    assert load_recipe(tmp_path / "a.toml") == recipe
    assert recipe.data.drop_labels == ("-1", "1,000")
    added = recipe.get_settings().keys() - base.get_settings().keys()
    assert added == {"data.drop_labels", "data.header", "data.delimiter"}


@pytest.mark.parametrize(
    "text",
    [
        "a = " + "[" * 100 + "]" * 100,
        "a = " + "[" * 10**5,
        "a = " + "{a = " * 10**5,
        "a" + ".a" * 10**5 + " = 1",
        "[network" + '."a"' * 10**5 + "]",
    ],
    ids=["list", "open_list", "inline_table", "key", "header"],
)
def test_load_recipe_rejects_deep_nesting(tmp_path, text):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=r"a\.toml: .*limit of 32 levels"):
        load_recipe(tmp_path / "a.toml")
