"""Text that is large, in many files, from a pipe, or in one line."""

import gzip
import json
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import EDGE_CASE_TEXTS, run_command, run_python
from tests.helpers.training import SMALL
from tf_nlm import text
from tf_nlm.common.types import IGNORE
from tf_nlm.data import bptt, read_labelled, read_lines, read_pairs, read_tagged, spool
from tf_nlm.text import chunking, word_tokenizer
from tf_nlm.text.pretokenizers import PRETOKENIZERS

TRAINING_TEXTS = [*EDGE_CASE_TEXTS, "It's N'th 'tis 3,5% \\/ can't cannot. -- \"Yes\" U.S. ▁ <unk>"]
FRAGMENTS = sorted(
    {*" ".join(TRAINING_TEXTS).split(), " ", "  ", "\n", "\t", "\x0b", "\x1c", "\xa0", "'s", "N"}
)
TOKENIZERS = {
    **{name: text.WordTokenizer.train(TRAINING_TEXTS, conventions=name) for name in PRETOKENIZERS},
    "spelling": text.SpellingTokenizer.train(TRAINING_TEXTS, conventions="spaces"),
    "bpe": text.BytePairTokenizer.train(TRAINING_TEXTS * 2, 500),
    "wordpiece": text.WordPieceTokenizer.train(TRAINING_TEXTS, 300),
}


@pytest.mark.parametrize("name", TOKENIZERS)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.just(" "), max_size=30).map("".join))
def test_encode_stream_matches_whole_line_encoding(name, line):
    tokenizer, line = TOKENIZERS[name], f"{line}a"
    actual = tokenizer.encode_stream([line])[:-1].tolist()
    assert actual == tokenizer.encode_without_special_tokens(line)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_encode_stream_gives_same_ids_for_chunked_line(name, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_LENGTH", 400)
    monkeypatch.setattr(chunking, "MAX_CACHE_ENTRIES", 10)
    tokenizer, line = TOKENIZERS[name], " ".join(TRAINING_TEXTS * 20)
    actual = tokenizer.encode_stream([line])[:-1].tolist()
    assert actual == tokenizer.encode_without_special_tokens(line)


def test_count_pruning_and_sampling_keep_frequent_words(lines, monkeypatch):
    corpus = [f"{line} rare{index}" for index, line in enumerate(lines * 10)]
    expected = text.WordTokenizer.train(corpus, 12).vocabulary
    monkeypatch.setattr(word_tokenizer, "MAX_COUNTED_WORDS", 50)
    monkeypatch.setattr(word_tokenizer, "MAX_CACHE_ENTRIES", 40)
    assert text.WordTokenizer.train(corpus, 12).vocabulary == expected
    monkeypatch.setattr(chunking, "SAMPLE_CHARACTERS", 5000)
    assert chunking.sample_lines(corpus) == corpus[::8]


@given(
    st.integers(1, 200), st.integers(1, 9), st.integers(1, 12), st.integers(0, 199), st.booleans()
)
def test_bptt_batches_contain_each_token_once_across_blocks(
    size, batch_size, length, shift, vary_length
):
    stream = np.arange(1, size + 1, dtype=np.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bptt, "BLOCK_SIZE", 40)
        rng = np.random.default_rng(0) if vary_length else None
        batches = bptt.BpttBatches(stream, 0, batch_size, length, rng, shift)
    ids, labels = np.hstack([x["ids"] for x, _ in batches]), np.hstack([y for _, y in batches])
    assert labels[labels != IGNORE].tolist() == np.roll(stream, shift).tolist()
    assert ids[labels != IGNORE].tolist() == [0, *np.roll(stream, shift)[:-1]]
    assert [x["window"][0] for x, _ in batches[1:]] == list(range(1, len(batches)))


@pytest.mark.parametrize("name", ["masked", "bidirectional"])
def test_sharded_encoder_epoch_covers_all_tokens(name, monkeypatch):
    model, lines = tiny.FACTORIES[name]()[0], tiny.LINES * 30

    def count_tokens(rng):
        batches = model.create_batch_generator(lines, 4, 16)(rng)
        special_token_count = 3 if name == "masked" else 0
        return sum(x["padding_mask"].sum() - special_token_count * len(y) for x, y in batches)

    expected_count = count_tokens(None)
    monkeypatch.setattr("tf_nlm.tasks.masked_language_model.SHARD_TOKENS", 300)
    monkeypatch.setattr("tf_nlm.data.stream.SHARD_CHUNK_SIZE", 50)
    monkeypatch.setattr("tf_nlm.tasks.bidirectional_language_model.SHARD_BLOCKS", 3)
    monkeypatch.setattr(spool, "BLOCK_CHARACTERS", 200)
    assert not isinstance(model.create_batch_generator(lines, 4, 16)(None), list)
    # A random second text is shorter if it comes from the end of a shard.
    assert count_tokens(np.random.default_rng(0)) == pytest.approx(
        expected_count, rel=0.02 * (name == "masked")
    )


def test_read_lines_accepts_globs_lists_and_special_characters(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/b.txt.gz").write_bytes(gzip.compress(b"two\r\n"))
    for name, content in {"a.txt": "\ufeffone", "c.txt": "", "[x].text": "three\n"}.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    assert list(read_lines([tmp_path / "**/*.txt*", tmp_path / "[x].text"])) == [
        "one",
        "two",
        "three",
    ]
    with pytest.raises(FileNotFoundError, match=r"\*\.csv: no such file"):
        read_lines(tmp_path / "*.csv")


def test_readers_parse_header_of_each_file(tmp_path):
    contents = {
        "a.csv": "text,label\nfine,good\nnice,good",
        "b.csv": "Label;Text\nGood;great",
        "a.tsv": "source\ttarget\nein\ta",
        "b.tsv": "target\tsource\ndog\tHund",
        "a.conll": "Bob B-PER",
        "b.conll": "left O",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    assert read_labelled(tmp_path / "*.csv")[1:] == [("nice", "good"), ("great", "good")]
    assert read_pairs(tmp_path / "*.tsv") == [("ein", "a"), ("Hund", "dog")]
    assert read_tagged(tmp_path / "*.conll") == [(["Bob"], ["B-PER"]), (["left"], ["O"])]


def test_read_lines_iterates_stdin_twice():
    code = "import tf_nlm; lines = tf_nlm.data.read_lines('-'); print([*lines, *lines])"
    assert run_python(code, input="a\r\nb\n").stdout == "['a', 'b', 'a', 'b']\n"


@pytest.mark.slow
def test_commands_treat_multiple_files_and_pipe_as_one_file(lines, text_file, cli, tmp_path):
    for index in range(3):
        shard = "\n".join(lines[40 * index :][:40]).encode()
        (tmp_path / f"{index}.gz").write_bytes(gzip.compress(shard))
    command = ["train", "rnnlm-ptb", *(f"--set={key}={x}" for key, x in SMALL.items()), "--out"]
    cli(*command, tmp_path / "many", "--train", tmp_path / "0.gz", tmp_path / "[12].gz")
    piped = text_file.read_text(encoding="utf-8")
    run_command(
        sys.executable, "-m", "tf_nlm", *command, tmp_path / "piped", "--train", "-", input=piped
    )
    assert len({str(tf_nlm.zoo.info(tmp_path / x).checksums) for x in ("many", "piped")}) == 1
    outputs = [
        cli("evaluate", tmp_path / "many", x, "--json").out for x in (tmp_path / "*.gz", text_file)
    ]
    assert json.loads(outputs[0]) == json.loads(outputs[1])


def test_train_accepts_single_long_line(lines, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_LENGTH", 100)
    options = {"train": [" ".join(lines)], "overrides": SMALL, "quiet": True}
    assert tf_nlm.training.train("rnnlm-ptb", tmp_path, **options).scores["valid"]["perplexity"] < 5
