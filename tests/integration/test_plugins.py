"""A network and a task from other packages, found as plugins."""

import json
import sys

import keras
import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import ROOT, run_command, run_python

PACKAGE = """
import keras, tf_nlm

@keras.saving.register_keras_serializable("acme")
class Bigram(tf_nlm.models.CausalNetwork):
    def __init__(self, width=8, units=4, **kwargs):
        super().__init__(width, **kwargs)
        self.mix = keras.Sequential([keras.layers.Dense(units, "tanh"), keras.layers.Dense(width)])

    def initial_state(self, batch_size):
        return []

    def call(self, ids, state, padding_mask=None, training=False):
        return self.mix(self.embedding(ids)), []
"""
RECIPE = """
[network]
name = "acme>Bigram"
units = 16

[training]
epochs = 3
batch_size = 4
sequence_length = 8
learning_rate = 0.03
"""


@pytest.mark.slow
def test_plugin_network_trains_saves_loads_and_exports(text_file, serve, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/acme.py").write_text(PACKAGE)
    (tmp_path / "zoo/recipe-only").mkdir(parents=True)
    (tmp_path / "zoo/recipe-only/recipe.toml").write_text(RECIPE)
    env = {"PYTHONPATH": str(tmp_path / "site"), "TF_NLM_ZOO": str(tmp_path / "zoo")}

    def run_cli(*arguments, check=True, **extra_env):
        return run_command(
            sys.executable,
            "-m",
            "tf_nlm",
            *arguments,
            env=env | extra_env,
            cwd=tmp_path,
            check=check,
        )

    run_cli(
        "train", "recipe-only", "--train", text_file, "--out", "zoo/acme", TF_NLM_PLUGINS="acme"
    )
    assert "acme" in run_cli("list").stdout
    failed_result = run_cli("score", "acme", "Hello", check=False)
    assert (failed_result.returncode, "TF_NLM_PLUGINS" in failed_result.stderr) == (2, True)

    # What pip writes for [project.entry-points."tf_nlm.plugins"].
    (dist_info := tmp_path / "site/acme-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[tf_nlm.plugins]\nacme = acme\n")
    export_directory = tmp_path / run_cli("export", "acme", "served").stdout.strip()
    run_python("import tf_nlm; tf_nlm.zoo.load('acme').save('a.keras')", env=env, cwd=tmp_path)
    code = "import keras, tf_nlm; lm = keras.saving.load_model('a.keras'); "
    code += "print(lm.score(['A dog sleeps.']).tolist())"
    scores = json.loads(run_python(code, env=env, cwd=tmp_path).stdout)
    assert scores[0] > -6
    served_scores = serve(export_directory, "serving_default", ["A dog sleeps."])["log_prob"]
    assert np.float32(served_scores) == pytest.approx(scores, rel=1e-5)


REGRESSOR_RECIPE = """
[task]
name = "example>Regressor"

[network]
name = "BagOfWords"
width = 8

[training]
epochs = 4
batch_size = 8
optimizer = "adamw"
learning_rate = 0.05
"""


def test_plugin_task_trains_saves_loads_and_exports(cli, serve, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("TF_NLM_PLUGINS", "regressor")
    monkeypatch.chdir(tmp_path)
    ratings = {"awful": -1.5, "dull": -0.5, "fine": 0.5, "superb": 1.5}
    rows = [f"film {index} is {word},{x}" for index in range(50) for word, x in ratings.items()]
    (tmp_path / "ratings.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "recipe.toml").write_text(REGRESSOR_RECIPE)

    cli("train", "recipe.toml", "--train", "ratings.csv", "--out", "model")
    assert len(tf_nlm.zoo.info("model").training["valid_correlations"]) == 4
    assert json.loads(cli("evaluate", "model", "ratings.csv", "--json").out)["pearson"] > 0.99

    model, texts = tf_nlm.zoo.load("model"), ["film 1 is awful", "film 2 is superb"]
    scores = model.score(texts)
    assert scores == pytest.approx([-1.5, 1.5], abs=0.2)
    assert np.float32(cli("score", "model", *texts).out.split()) == pytest.approx(scores, abs=1e-4)
    model.save("model.keras")
    assert keras.saving.load_model("model.keras").score(texts) == pytest.approx(scores)
    export_directory = tmp_path / cli("export", "model", "served").out.strip()
    assert np.float32(serve(export_directory, "serving_default", texts)["score"]) == pytest.approx(
        scores, abs=1e-5
    )
