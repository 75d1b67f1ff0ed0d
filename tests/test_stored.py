"""Files of every format version load and give their recorded results. Never rewrite a fixture."""

import json
import shutil
from pathlib import Path

import keras
import pytest

import tf_nlm
from tests.stored_inputs import LINES, compute_outputs, create_tone, record_training_steps
from tf_nlm import zoo

STORED = Path(__file__).parent / "stored"
RECIPE = (STORED / "v1/run.toml").read_text()
AUDIO_MODELS = ("detector", "listener", "recognizer")
CASES = [
    pytest.param(path.parent / name, expected, id=f"{path.parent.name}/{name}")
    for path in sorted(STORED.glob("*/expected.json"))
    for name, expected in json.loads(path.read_text()).items()
]


def compute_results(path):
    model = keras.saving.load_model(path) if path.suffix == ".keras" else zoo.load(path)
    if isinstance(model, tf_nlm.vectors.WordVectors):
        return model["Rome"].tolist()
    if isinstance(model, tf_nlm.tasks.LanguageModel):
        return model.score(LINES).tolist()
    return compute_outputs(model, create_tone("hi") if path.stem in AUDIO_MODELS else "ein Hund")


def resume_run(directory):
    lines = tf_nlm.data.read_lines(directory / "text.txt")
    with record_training_steps() as steps:
        manifest = tf_nlm.training.train(
            directory / "run.toml", directory / "run", train=lines, save_every=0, quiet=True
        )
    assert len(steps) == 5  # A restart would reach the same scores, in 12 steps.
    return manifest.scores["valid"]


def test_current_format_version_has_fixtures(tmp_path):
    directory = zoo.save(zoo.load(STORED / "v1/embedder"), tmp_path / "model")
    version = json.loads((directory / "manifest.json").read_text())["format_version"]
    assert (STORED / f"v{version}/expected.json").exists()


@pytest.mark.parametrize(("path", "expected"), CASES)
def test_stored_file_gives_recorded_results(path, expected, tmp_path):
    if path.suffix == ".checkpoint":
        actual = resume_run(shutil.copytree(path.parent, tmp_path / "copy"))
    else:
        actual = compute_results(path)
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
