"""An output directory has one writer, is never renamed, and keeps its user's files."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import run_command
from tests.helpers.training import SMALL, interrupt_at, train
from tf_nlm import zoo
from tf_nlm.zoo.manifest import DOCUMENT_CHECKSUMS
from tf_nlm.zoo.output_directory import OutputDirectory
from tf_nlm.zoo.weights import ArrayFile, write_arrays

MODEL_FILES = {"manifest.json", "tokenizer.json", "weights.safetensors"}
DOCUMENTS = {"README.md", "recipe.toml"}
HOLD_LOCK = """
import pathlib, sys
from tf_nlm.zoo.output_directory import OutputDirectory
with OutputDirectory(pathlib.Path(sys.argv[1])).lock():
    print(flush=True)
    sys.stdin.read()
"""


def create_vectors(value):
    return tf_nlm.vectors.WordVectors([f"word{value}", "b"], np.full((2, 2), value))


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def generate_failing_lines():
    yield pytest.fail("the training text was read")


@pytest.fixture(scope="module")
def finished_run(lines, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train(directory, lines, overrides={**SMALL, "epochs": 1})
    return directory


@pytest.fixture(params=["current", "legacy"])
def run_directory(request, finished_run, tmp_path):
    """A copy of a finished run. Earlier releases stored no checksums of its documents."""
    directory = shutil.copytree(finished_run, tmp_path / "run")
    if request.param == "legacy":
        manifest = json.loads((directory / "manifest.json").read_text())
        del manifest["training"][DOCUMENT_CHECKSUMS]
        (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


def test_lock_rejects_other_writers_until_its_process_dies(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        for recipe in ("rnnlm-ptb", "glove-enwiki"):
            with pytest.raises(BlockingIOError, match="is locked by another"):
                tf_nlm.training.train(recipe, tmp_path, train=generate_failing_lines())
        with pytest.raises(BlockingIOError, match="is locked by another"):
            zoo.save(create_vectors(0), tmp_path)
        process.kill()
    assert list_names(zoo.save(create_vectors(0), tmp_path)) == MODEL_FILES


def test_train_holds_the_lock_while_it_reads_the_text(lines, tmp_path):
    def generate_lines():
        with pytest.raises(BlockingIOError):
            zoo.save(create_vectors(0), tmp_path)
        yield from lines

    (tmp_path / "lost+found").mkdir()
    tf_nlm.training.train("ngram-ptb", tmp_path, train=generate_lines())
    assert list_names(tmp_path) == {*MODEL_FILES, *DOCUMENTS, "lost+found"}


@pytest.mark.parametrize("recipe", ["rnnlm-ptb", "word2vec-enwiki"])
def test_train_rejects_an_unwritable_directory_before_it_reads_the_text(recipe, text_file):
    with pytest.raises(OSError, match="cannot write to the output directory"):
        tf_nlm.training.train(recipe, text_file / "out", train=generate_failing_lines())


MOUNTED_RUN = """
import subprocess, sys, tf_nlm
parent, out = sys.argv[1], sys.argv[1] + "/volume"
def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)
def train(out):
    return tf_nlm.training.train("glove-enwiki", out, train=["a b c"] * 9, overrides={"epochs": 2})
mount("-t", "tmpfs", "none", parent)
subprocess.run(["mkdir", out], check=True)
mount("-t", "tmpfs", "none", out)
mount("-o", "remount,ro", parent)
try:
    train(parent + "/other")
except OSError as error:
    print(error, "tensorflow" in sys.modules)
manifest = train(out)
mount("-o", "remount,ro", out)
assert train(out) == manifest
vectors = tf_nlm.zoo.load(out)
mount("-o", "remount,rw", out)
print(len(tf_nlm.zoo.load(tf_nlm.zoo.save(vectors, out, overwrite=True))))
"""


@pytest.mark.slow
def test_train_and_save_write_to_a_mount_point_under_a_read_only_parent(tmp_path):
    probe = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or run_command(*probe, check=False).returncode:
        pytest.skip("this user cannot mount in a private namespace")
    error, word_count = run_command(
        "unshare", "--mount", sys.executable, "-c", MOUNTED_RUN, tmp_path
    ).stdout.splitlines()
    assert error.endswith("/other: Read-only file system False")
    assert word_count == "3"


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_load_returns_one_version_during_saves(has_hard_links, tmp_path, monkeypatch):
    def reject_link(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    def save_versions():
        for version in range(1, 40):
            zoo.save(create_vectors(version), directory, overwrite=True)

    if not has_hard_links:
        monkeypatch.setattr("pathlib.Path.hardlink_to", reject_link)
    directory, versions = zoo.save(create_vectors(0), tmp_path / "model"), []
    inode = directory.stat().st_ino
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save_versions)
        while not saving.done():
            vectors = zoo.load(directory)
            versions.append(int(vectors["b"][0]))
            assert vectors.words[0] == f"word{versions[-1]}"
        saving.result()
    assert versions == sorted(versions)
    assert zoo.load(directory)["b"][0] == 39
    assert (directory.stat().st_ino, list_names(tmp_path)) == (inode, {"model"})


def test_save_removes_generated_documents(run_directory):
    zoo.save(create_vectors(0), run_directory, overwrite=True)
    assert list_names(run_directory) == {*MODEL_FILES, "logs"}


def test_save_removes_the_documents_of_a_copied_entry(tmp_path):
    directory = shutil.copytree(zoo.registry.resolve_model_path("trigger-fsdd"), tmp_path / "copy")
    assert list_names(zoo.save(create_vectors(0), directory, overwrite=True)) == MODEL_FILES


@pytest.mark.parametrize("name", sorted(DOCUMENTS))
def test_save_keeps_an_edited_document(run_directory, name):
    path = run_directory / name
    text = path.read_text().replace("epochs = 1", "epochs = 9").replace("card", "card of mine")
    path.write_text(text)
    os.utime(path, (path.stat().st_atime, path.stat().st_mtime + 1))
    for _ in range(2):
        zoo.save(create_vectors(0), run_directory, overwrite=True)
        assert list_names(run_directory) == {*MODEL_FILES, "logs", name}
        assert path.read_text() == text


def test_save_rejects_weights_that_the_manifest_does_not_list(tmp_path):
    directory = shutil.copytree(zoo.registry.resolve_model_path("gpt2"), tmp_path / "copy")
    (directory / "weights.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match="is not part of the model"):
        zoo.save(create_vectors(0), directory, overwrite=True)


def test_train_rejects_another_programs_log(lines, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/training.csv").write_text("epoch,loss\n0,1.5\n")
    with pytest.raises(FileExistsError, match="not a model directory"):
        train(tmp_path, lines)


@pytest.mark.parametrize("has_new_model", [False, True])
def test_save_completes_a_legacy_replacement(has_new_model, tmp_path):
    backup, directory = zoo.save(create_vectors(0), tmp_path / "old"), tmp_path / "model"
    for name in ("README.md", "notes.txt"):
        (backup / name).write_text("mine")
    if has_new_model:
        zoo.save(create_vectors(1), directory)
    backup.rename(tmp_path / ".model.replaced")
    assert zoo.load(directory)["b"][0] == has_new_model
    with OutputDirectory(directory).lock():
        assert zoo.load(directory)["b"][0] == has_new_model
    zoo.save(create_vectors(2), directory, overwrite=True)
    assert list_names(tmp_path) == {"model"}
    assert list_names(directory) == {*MODEL_FILES, "README.md", "notes.txt"}


def test_train_resumes_a_legacy_checkpoint_and_keeps_a_users_card(
    text_file, cli, tmp_path, monkeypatch
):
    out, checkpoint = tmp_path / "out", tmp_path / "out/training.checkpoint"
    command = ["train", "rnnlm-ptb", "--train", text_file, "--out", out]
    command += [f"--set={key}={value}" for key, value in SMALL.items()]
    for step, hint in ((1, "no checkpoint to resume from yet"), (40, f"resume from {checkpoint}")):
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            assert hint in cli(*command, status=130).err.splitlines()[-1]
    checkpoint.rename(tmp_path / "out.checkpoint")
    (out / "README.md").write_text("mine")
    assert f"resuming from {out}.checkpoint" in cli(*command).err
    assert list_names(tmp_path) == {"out", "text.txt"}
    assert list_names(out) == {*MODEL_FILES, *DOCUMENTS, "logs"}
    assert (out / "README.md").read_text() == "mine"


@pytest.mark.parametrize("nfc", [False, True])
def test_resumed_run_trains_the_tokenizer_of_its_checkpoint(nfc, lines, tmp_path, monkeypatch):
    texts = [f"{line} Bru\u0308cke" for line in lines]
    with monkeypatch.context() as patch:
        interrupt_at(patch, 40)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, texts)
    if not nfc:  # As a release without NFC wrote it.
        file = ArrayFile(tmp_path / "training.checkpoint")
        metadata = {key: value for key, value in file.metadata.items() if key != "nfc"}
        write_arrays(tmp_path / "copy", file.read_arrays(), metadata)
        (tmp_path / "copy").replace(tmp_path / "training.checkpoint")
    train(tmp_path, texts)
    tokenizer = zoo.load(tmp_path).tokenizer
    assert tokenizer.nfc == nfc
    assert any("\u0308" in token for token in tokenizer.vocabulary) != nfc
