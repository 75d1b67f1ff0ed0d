import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import tf_nlm
from tests.helpers.support import run_command, run_python

COMMAND = [sys.executable, "-m", "tf_nlm"]
SMALL_MODEL_OPTIONS = [
    "--set",
    "network.width=32",
    "--set",
    "embedding_width=16",
    "--batch-size",
    "4",
    "--sequence-length",
    "8",
    "--learning-rate",
    ".02",
]


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["info", "rnnlm-ptb"], ["train", "--help"]]
)
def test_metadata_commands_import_no_heavy_dependencies(arguments):
    code = """
import atexit, sys
atexit.register(lambda: print({"tensorflow", "keras", "numpy"} & set(sys.modules), file=sys.stderr))
import tf_nlm.cli
tf_nlm.cli.main(sys.argv[1:])
"""
    output = run_python(code, *arguments)
    assert output.stdout
    assert output.stderr == "set()\n"


def test_score_writes_to_stdout_without_tensorflow_logs(rnnlm, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    output = run_command(*COMMAND, "score", "rnnlm-ptb", "Sales fell.", "Sales rose.")
    assert list(map(float, output.stdout.split())) == pytest.approx(
        rnnlm.score(["Sales fell.", "Sales rose."]), abs=1e-3
    )
    assert output.stderr == ""


def test_train_writes_directory_that_other_commands_load(cli, text_file, tmp_path):
    output_directory = tmp_path / "runs/mine"
    output = cli(
        "train",
        "rnnlm-ptb",
        "--train",
        text_file,
        "--valid",
        text_file,
        "--out",
        output_directory,
        "--epochs",
        6,
        *SMALL_MODEL_OPTIONS,
    )
    assert "epoch 6/6" in output.err
    model = tf_nlm.zoo.load(output_directory)
    assert model.tokenizer.tokenize("The 12 figs, 你好") == ["The", "12", "figs", ",", "你", "好"]

    result = json.loads(cli("evaluate", output_directory, text_file, "--json").out)
    assert result == vars(model.measure(tf_nlm.data.read_lines(text_file)))
    assert f"{result['perplexity']:.2f}" in output.out
    assert f"{result['perplexity']:.2f}" in cli("info", output_directory).out
    assert (
        cli(
            "generate", output_directory, "My aunt sat on", "--num-beams", 2, "--max-new-tokens", 2
        ).out
        == "the mat\n"
    )
    assert cli("export", output_directory, tmp_path / "served").out == f"{tmp_path}/served/1\n"

    text_file.write_text("The cat\n\nA dog\n")
    scores = cli("score", output_directory, "--file", text_file).out.split()
    assert list(map(float, scores)) == pytest.approx(
        model.score(["The cat", "", "A dog"]), abs=1e-3
    )


@pytest.mark.dataset
def test_train_with_init_keeps_vocabulary_and_lowers_perplexity(
    cli, rnnlm, text_file, lines, tmp_path
):
    cli(
        "train",
        "rnnlm-ptb",
        "--init",
        "rnnlm-ptb",
        "--train",
        text_file,
        "--out",
        tmp_path / "tuned",
        "--batch-size",
        4,
    )
    tuned = tf_nlm.zoo.load(tmp_path / "tuned")
    assert tuned.tokenizer.get_config() == rnnlm.tokenizer.get_config()
    assert tuned.perplexity(lines) < rnnlm.perplexity(lines) / 5
    news = list(tf_nlm.data.load("ptb", "valid"))[:100]
    assert tuned.perplexity(news) < 3 * rnnlm.perplexity(news)


def test_train_resumes_after_sigkill(text_file, tmp_path):
    command = [
        *COMMAND,
        "train",
        "rnnlm-ptb",
        "--train",
        text_file,
        "--out",
        tmp_path / "out",
        "--epochs",
        "20",
        *SMALL_MODEL_OPTIONS,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "out/training.checkpoint").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    messages = run_command(*command).stderr.splitlines()
    assert messages[0].startswith("first example: ")
    assert messages[2].startswith("resuming from")
    assert all(message.startswith("epoch") for message in messages[3:])
    assert len(tf_nlm.zoo.info(tmp_path / "out").training["valid_perplexities"]) == 20
    assert not [*tmp_path.rglob("*.checkpoint"), *tmp_path.rglob("*.staging")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("score rnnlm-pbt hello", "did you mean 'rnnlm-ptb'"),
        ("score rnnlm-ptb", "either TEXT or --file"),
        ("evaluate rnnlm-ptb gone.txt", "gone.txt: no such file"),
        ("evaluate rnnlm-ptb empty.txt", "empty.txt is empty"),
        ("evaluate rnnlm-ptb latin.txt", "latin.txt, line 1: not UTF-8"),
        ("generate rnnlm-ptb the --top-p 7", "top_p must lie in"),
        ("export rnnlm-ptb empty.txt", "is a file"),
        ("train rnnlm-ptb --train latin.txt --out out", "not UTF-8"),
        ("train rnnlm-ptb --train text.txt --valid empty.txt --out out", "empty.txt is empty"),
        ("train rnnlm-ptb --train text.txt --out .", "not a model directory"),
        ("train rnnlm-ptb --train text.txt --out out --epochs many", "epochs must be"),
        (
            "train rnnlm-ptb --train text.txt --out out --init rnnlm-ptb --set width=8",
            "does not fit",
        ),
        ("train rnnlm-ptb --train text.txt --out out --set residual=true", "network.residual"),
        (
            "train rnnlm-ptb --train text.txt --out out --clip-norm inf",
            "clip_norm must be a finite",
        ),
        ("train rnnlm-ptb --out out --set network.dropout=nan", "network.dropout must be a finite"),
        ("train rnnlm-ptb --train text.txt --out out --tag-names O", "tag_names does not apply"),
        ("score rnnlm-ptb --file text.txt --text-column body", "names the column body"),
        ("score rnnlm-ptb a --text-column body", "--text-column applies only to --file"),
        ("train rnnlm-ptb", "--out"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_files(
    cli, text_file, monkeypatch, arguments, message
):
    monkeypatch.chdir(text_file.parent)
    text_file.with_name("empty.txt").touch()
    text_file.with_name("latin.txt").write_bytes(b"caf\xe9\n")
    output = cli(*arguments.split(), status=2)
    assert message in output.err
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert len(list(text_file.parent.iterdir())) == 3


@pytest.fixture
def echo_classifier(monkeypatch):
    """Makes `classify` print its inputs."""
    model = SimpleNamespace(labels=["a", "b"], classify=lambda texts: texts)
    monkeypatch.setattr(tf_nlm.zoo, "load", lambda _: model)


@pytest.mark.usefixtures("echo_classifier")
@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", 'id,Text\n1,"a, b"\n2,\n3,"c\nd"\n', "", ["a, b", "", "c\\nd"]),
        ("a.csv", "text\na\n\nb\n", "", ["a", "", "b"]),
        ("a.csv", "Tickets\n\nid;note\n1;a\n", "--text-column note", ["a"]),
        ("a.csv", "1,a\n2,b\n", "--text-column 2 --header false", ["a", "b"]),
        ("a.csv", "text\na, b\n", "--header false", ["text", "a, b"]),
        ("a.jsonl", '{"id": 1, "text": "a"}\n', "", ["a"]),
        ("a.txt", '{"id": 1, "text": "a"}\n', "", ["a"]),
        ("a.txt", "text\tlabel\r\na\tgood\r\n", "", ["a"]),
        ("a.txt", "Review, then sign.\n\ntext\n", "", ["Review, then sign.", "", "text"]),
        ("a.txt", "text\na\rb\n", "", ["text", "a\\rb"]),
        ("a.tsv", "premise\thypothesis\na\tb\n", "", ["('a', 'b')"]),
        ("a.tsv", "a\tb\n", "--pairs", ["['a', 'b']"]),
    ],
)
def test_file_option_reads_text_column(cli, tmp_path, name, content, options, expected):
    (tmp_path / name).write_bytes(content.encode())
    output = cli("classify", "model", "--file", tmp_path / name, *options.split())
    assert output.out.splitlines() == expected


@pytest.mark.usefixtures("echo_classifier")
def test_file_option_rejects_table_without_text_column(cli, tmp_path):
    (tmp_path / "a.csv").write_text("id,note\n1,a\n")
    assert "--text-column" in cli("classify", "model", "--file", tmp_path / "a.csv", status=2).err


@pytest.mark.usefixtures("echo_classifier")
def test_classify_escapes_control_characters(cli):
    output = cli("classify", "model", "a\nb", "\x1b[2J\x9b", "c\u2028d")
    assert output.out.splitlines() == ["a\\nb", "\\u001b[2J\\u009b", "c\\u2028d"]


@pytest.mark.parametrize(
    ("command", "model", "failure_line"),
    [("transcribe", "ctc-fsdd", ""), ("detect", "trigger-fsdd", "null")],
)
def test_file_commands_continue_after_invalid_file(cli, tmp_path, command, model, failure_line):
    soundfile.write(tmp_path / "good.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 8000)
    (tmp_path / "bad.wav").write_bytes(b"RIFF")
    (tmp_path / "list.csv").write_text("id,file\n1,bad.wav\n2,good.wav\n3,gone.wav\n4,good.wav\n")
    (expected,) = cli(command, model, tmp_path / "good.wav").out.splitlines()
    output = cli(command, model, "--file", tmp_path / "list.csv", status=2)
    assert output.out.splitlines() == [failure_line, expected] * 2
    first_error, second_error = output.err.splitlines()
    assert "bad.wav" in first_error
    assert "gone.wav" in second_error


def test_evaluate_passes_reader_options(cli, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"tokens": ["In", "Rome"], "tags": [0, 1]}')
    command = ["evaluate", "bilstm-ner-wikigold", path, "--json"]
    assert "--tag-names" in cli(*command, status=2).err
    assert json.loads(cli(*command, "--tag-names", "O,B-LOC").out)["entities"] == 1
