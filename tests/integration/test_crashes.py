"""Kills, full disks, race conditions and untrusted directories cause no data loss or leak."""

import csv
import functools
import hashlib
import http.server
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import run_python
from tests.helpers.training import SMALL, interrupt_at, train
from tf_nlm import zoo
from tf_nlm.training import trainer
from tf_nlm.zoo.weights import read_arrays, write_arrays

# The process kills itself just before its n-th file modification under `root`.
SELF_KILL_CODE = """
import os, signal, sys
root, remaining = sys.argv[1], int(sys.argv[2])
def count_modifications(event, details):
    global remaining
    changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.link")
    writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
    if (changes or writes) and (str(details[0]).startswith(root) or event == "os.remove"):
        remaining -= 1
        if remaining == 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count_modifications)
"""
COMMAND = "import sys; from tf_nlm.cli import main; sys.exit(main(sys.argv[3:]))"
FILE_SIZE_LIMIT_CODE = (
    "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv[2])] * 2)\n"
)
SET_OPTIONS = [f"--set={key}={value}" for key, value in SMALL.items()]


def run_with_kill(code, root, kill_index, *arguments):
    """Returns whether `code` completed before file modification number `kill_index`."""
    result = run_python(SELF_KILL_CODE + code, root, kill_index, *arguments, check=False)
    assert result.returncode in (0, -signal.SIGKILL), result.stderr
    return result.returncode == 0


def create_vectors(value):
    return tf_nlm.vectors.WordVectors(["a", "b"], np.full((2, 2), value))


def test_save_is_atomic_under_sigkill(tmp_path):
    code = """
import numpy, tf_nlm
new = tf_nlm.vectors.WordVectors(["a", "b"], numpy.ones((2, 2)))
tf_nlm.zoo.save(new, sys.argv[1] + "/mine", overwrite=True)
"""
    loaded_values = []
    for kill_index in range(1, 100):
        directory = zoo.save(create_vectors(0), tmp_path / str(kill_index) / "mine")
        (directory / "notes.txt").write_text("mine")
        has_completed = run_with_kill(code, directory.parent, kill_index)
        loaded_values.append(zoo.load(directory)["a"][0])
        assert (
            zoo.load(shutil.copytree(directory, tmp_path / f"copy{kill_index}"))["a"][0]
            == loaded_values[-1]
        )
        zoo.save(create_vectors(2), directory, overwrite=True)
        assert (directory / "notes.txt").read_text() == "mine"
        assert list(directory.parent.iterdir()) == [directory]
        assert not list(directory.glob(".*"))
        if has_completed:
            break
    assert loaded_values == sorted(loaded_values)
    assert loaded_values.count(0) > 5 < loaded_values.count(1)


@pytest.mark.slow
def test_train_matches_uninterrupted_run_after_repeated_kills(text_file, lines, tmp_path):
    output_directory = tmp_path / "runs/out"
    command = ["train", "rnnlm-ptb", "--train", text_file, "--out", output_directory]
    command += ["--save-every=0", *SET_OPTIONS]
    kill_count = 0
    while not run_with_kill(COMMAND, output_directory.parent, 5 + 17 * kill_count, *command):
        kill_count += 1
    assert kill_count > 6
    assert (
        zoo.info(output_directory).checksums == train(tmp_path / "uninterrupted", lines).checksums
    )
    assert [row["step"] for row in read_log(output_directory)] == [
        x["step"] for x in read_log(tmp_path / "uninterrupted")
    ]
    assert not list(output_directory.parent.rglob("*.checkpoint"))
    assert not list(output_directory.glob(".*"))


@pytest.mark.slow
def test_export_publishes_no_version_on_kill_or_full_disk(trained, tmp_path):
    directory, export_directory = zoo.save(trained, tmp_path / "model"), tmp_path / "served"
    command = ["export", directory, export_directory]
    result = run_python(FILE_SIZE_LIMIT_CODE + COMMAND, "", 20_000, *command, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f"tf-nlm: cannot write {export_directory}")
    assert not run_with_kill(COMMAND, export_directory, 8, *command)
    assert list(export_directory.glob(".*/**/saved_model.pb"))
    assert not list(export_directory.glob("[0-9]*"))
    assert [tf_nlm.serving.export(trained, export_directory)] == list(export_directory.iterdir())


def test_train_keeps_checkpoint_on_full_disk(text_file, lines, tmp_path, monkeypatch):
    output_directory, checkpoint = tmp_path / "out", tmp_path / "out/training.checkpoint"
    interrupt_at(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        train(output_directory, lines, save_every=0)
    checkpoint_bytes = checkpoint.read_bytes()
    command = ["train", "rnnlm-ptb", "--train", text_file, "--out", output_directory, *SET_OPTIONS]
    result = run_python(
        FILE_SIZE_LIMIT_CODE + COMMAND, "", len(checkpoint_bytes) // 2, *command, check=False
    )
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith(f"tf-nlm: cannot write {checkpoint}: ")
    assert checkpoint.read_bytes() == checkpoint_bytes


@pytest.mark.parametrize("save_every", [0, 1000])
def test_train_stops_on_nan_without_checkpointing_it(lines, tmp_path, monkeypatch, save_every):
    original = trainer.Trainer.on_train_batch_end

    def inject_nan(self, batch, logs):
        if self.progress.step == self.steps_per_epoch + 3:
            weight = self.model.trainable_weights[0]
            weight.assign(weight * np.nan)
        original(self, batch, logs)

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "on_train_batch_end", inject_nan)
        with pytest.raises(ValueError, match=r"diverged.*training\.checkpoint holds the last"):
            train(tmp_path / "out", lines, save_every=save_every)
    assert np.isfinite(zoo.load(tmp_path / "out").perplexity(lines))
    assert train(tmp_path / "out", lines).scores["valid"]["perplexity"] < 4


def read_log(output_directory):
    with (output_directory / "logs/training.csv").open() as file:
        return list(csv.DictReader(file))


def test_train_logs_each_step_once_after_interruption(lines, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    monkeypatch.setattr(trainer, "LOG_EVERY_STEPS", 10)
    with monkeypatch.context() as patch:
        interrupt_at(patch, 51)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "out", lines)
    scores = train(tmp_path / "out", lines).training["valid_perplexities"]
    rows = read_log(tmp_path / "out")
    steps = [int(row["step"]) for row in rows]
    assert steps == sorted({*steps, *range(10, steps[-1], 10)})
    assert [float(x["val_perplexity"]) for x in rows if x["val_perplexity"]] == pytest.approx(
        scores, abs=0.01
    )
    events = EventAccumulator(str(tmp_path / "out/logs")).Reload().Tensors("val_perplexity")
    assert [float(make_ndarray(x.tensor_proto)) for x in events] == pytest.approx(scores, abs=0.01)


def test_train_rejects_newer_checkpoint_format(lines, tmp_path):
    write_arrays(tmp_path / "out.checkpoint", {}, {"fingerprint": "", "format_version": "2"})
    assert read_arrays(tmp_path / "out.checkpoint")[0] == {}
    with pytest.raises(ValueError, match=r"out\.checkpoint has format version 2"):
        train(tmp_path / "out", lines)


def test_download_tolerates_kills_and_concurrent_processes(tmp_path, monkeypatch):
    content = b"a line\n" * 500_000
    (tmp_path / "text.txt").write_bytes(content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("localhost", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = (
            "a.txt",
            f"http://localhost:{server.server_port}/text.txt",
            hashlib.sha256(content).hexdigest(),
        )
        code = f"from tf_nlm.data.datasets.downloads import *; fetch_file(DatasetFile{source})"
        for kill_index in range(1, 12):
            monkeypatch.setenv("TF_NLM_CACHE", str(cache := tmp_path / str(kill_index)))
            run_with_kill(code, cache, kill_index)
            with ThreadPoolExecutor() as pool:
                list(pool.map(run_python, [code] * 2))
            assert [path.read_bytes() == content for path in cache.rglob("a.txt")] == [True]
        server.shutdown()


@pytest.mark.slow
def test_saved_model_caches_one_export_for_concurrent_processes(trained, tmp_path):
    directory = zoo.save(trained, tmp_path / "model")
    code = "import sys, tf_nlm; print(tf_nlm.zoo.saved_model(sys.argv[1]))"
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_python, [code] * 2, [directory] * 2))
    assert {result.stdout.strip() for result in results} == {str(zoo.saved_model(directory))}


@pytest.mark.parametrize("name", ["README.md", "recipe.toml", "weights.safetensors"])
def test_commands_reject_symlink_outside_untrusted_directory(name, cli, tmp_path):
    directory = shutil.copytree(
        zoo.registry.resolve_model_path("trigger-fsdd"), tmp_path / "untrusted"
    )
    (directory / name).rename(tmp_path / "secret")
    (directory / name).symlink_to("../secret")
    for command in (["info"], ["export", tmp_path / "a"], ["train", "--out", tmp_path / "b"]):
        output = cli(command[0], directory, *command[1:], status=2)
        assert f"{name} is a link to a file outside" in output.err


@pytest.mark.parametrize("recipe_template", ['init = "{}"', '[own_text]\nencoder_from = "{}"'])
def test_load_recipe_rejects_path_in_untrusted_recipe(recipe_template, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        recipe_template.format(sys.prefix) + '\n[network]\nname = "RNN"'
    )
    with pytest.raises(ValueError, match="starts from the path"):
        tf_nlm.training.load_recipe(tmp_path)
    assert tf_nlm.training.load_recipe(tmp_path / "recipe.toml").network == {"name": "RNN"}
