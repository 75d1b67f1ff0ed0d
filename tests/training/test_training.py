import sys
import tomllib

import numpy as np
import pytest

import tf_nlm
from tests.helpers.support import run_command
from tests.helpers.training import SMALL, interrupt_at, train
from tf_nlm.common.types import IGNORE
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.models.registry import deserialize_network
from tf_nlm.training import load_recipe, optimizer
from tf_nlm.training.recipe import TrainingConfig, flatten_dict


@pytest.mark.parametrize(
    "extra_overrides", [{}, {"vary_windows": True, "averaged_epochs": 3, "cell": "lstm"}]
)
def test_interrupted_run_resumes_to_same_weights(lines, tmp_path, monkeypatch, extra_overrides):
    monkeypatch.setattr(sys.modules[__name__], "SMALL", {**SMALL, **extra_overrides})
    uninterrupted = train(tmp_path / "unbroken", lines)
    assert uninterrupted.scores["valid"]["perplexity"] < 4
    tokenizer = tf_nlm.zoo.load(tmp_path / "unbroken").tokenizer
    steps = -(-len(tokenizer.encode_stream(lines[:114])) // 32)
    for step in (5, steps, steps + 7):
        with monkeypatch.context() as patch:
            interrupt_at(patch, step)
            with pytest.raises(KeyboardInterrupt):
                train(tmp_path / "broken", lines, save_every=0)
    assert tf_nlm.zoo.info(tmp_path / "broken").training["best_epoch"] == 1
    for change in ({"overrides": {**SMALL, "seed": 1}}, {"valid": lines[:3]}):
        with pytest.raises(ValueError, match="another recipe or other text"):
            train(tmp_path / "broken", lines, **change)
    assert train(tmp_path / "broken", lines).checksums == uninterrupted.checksums
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "unbroken"]


def test_train_keeps_best_epoch_and_does_not_repeat_finished_run(lines, tmp_path):
    reversed_lines = [" ".join(reversed(line.split())) for line in lines[:10]]
    manifest = train(tmp_path / "out", lines, valid=reversed_lines)
    history = manifest.training["valid_perplexities"]
    assert min(history) < history[-1]
    assert tf_nlm.zoo.load(tmp_path / "out").perplexity(reversed_lines) == pytest.approx(
        min(history), abs=0.01
    )
    assert train(tmp_path / "out", lines, valid=reversed_lines) == manifest
    with pytest.raises(FileExistsError, match="another model"):
        train(tmp_path / "out", lines)
    stored = load_recipe(tmp_path / "out")
    assert (stored.network["width"], stored.training.precision, stored.data.conventions) == (
        32,
        "lossless",
        "natural",
    )


def test_diverging_run_raises_and_writes_no_model(lines, tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train(tmp_path / "out", lines, overrides={**SMALL, "learning_rate": 1e30})
    assert not list(tmp_path.iterdir())


def test_corrupt_checkpoint_error_includes_path(lines, tmp_path):
    (tmp_path / "out.checkpoint").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"out\.checkpoint is damaged"):
        train(tmp_path / "out", lines)


@pytest.mark.parametrize("name", tf_nlm.zoo.list())
def test_bundled_recipe_matches_manifest(name):
    recipe, manifest = load_recipe(name), tf_nlm.zoo.info(name)
    assert flatten_dict(recipe.network).items() <= flatten_dict(manifest.network).items()
    assert recipe.task.items() <= manifest.task.items()
    if manifest.task["name"] == "WordVectors":  # They have no validation history.
        assert recipe.training.epochs == manifest.training["epochs"]
    elif manifest.checksums.get("weights.safetensors"):
        (history,) = (x for key, x in manifest.training.items() if key.startswith("valid_"))
        assert tomllib.loads(recipe.to_toml())["training"]["epochs"] == len(history)


@pytest.mark.parametrize(("name", "millions"), [("lstm", 66), ("rhn", 23), ("awd-lstm", 24)])
def test_paper_recipe_has_published_parameter_count(name, millions):
    network = deserialize_network(load_recipe(f"{name}-ptb-paper").network)
    network.set_vocabulary_size(10_000)
    assert network.count_params() // 10**6 == millions


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*tf_nlm.zoo.list("*-ptb", recipes=True)} - {"rnnlm-ptb"}))
def test_zoo_recipe_trains_on_user_text(name, lines, tmp_path):
    overrides = {"epochs": 2, "batch_size": 2, "sequence_length": 16}
    manifest = tf_nlm.training.train(name, tmp_path / "out", train=lines, overrides=overrides)
    assert manifest.scores["valid"]["perplexity"] < 6


@pytest.mark.dataset
def test_bundled_vocabulary_matches_training_split(rnnlm):
    tokenizer = tf_nlm.text.WordTokenizer.train(
        tf_nlm.data.load("ptb", "train"), 10_000, "treebank"
    )
    assert tokenizer.vocabulary == rnnlm.tokenizer.vocabulary


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"epochs": 0}, "epochs must lie in"),
        ({"epochs": 2.5}, "epochs must be of type int"),
        ({"gradient": "sample"}, "did you mean 'sampled'"),
        ({"net.width": 3}, "unknown recipe table"),
        ({"network.widht": 3}, "did you mean 'width'"),
        ({"network.width": "wide"}, "RNN cannot take"),
        ({"network.cell": "hopfield"}, "cell must be one of"),
    ],
)
def test_invalid_override_error_names_key(lines, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "out", lines, overrides=change)
    assert not list(tmp_path.iterdir())


def test_load_recipe_accepts_bom_and_crlf(tmp_path):
    recipe = load_recipe("rnnlm-ptb")
    (tmp_path / "a.toml").write_bytes(recipe.to_toml().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_recipe(tmp_path / "a.toml") == recipe


def test_warmup_stable_decay_has_expected_values():
    schedule = optimizer.WarmupStableDecay(2.0, steps=10, warmup_steps=2, decay_steps=4)
    np.testing.assert_allclose(schedule(np.arange(11)), [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5, 0])


def test_schedule_applies_epoch_decay():
    config = TrainingConfig(
        epochs=4, learning_rate=8, warmup_steps=0, decay_fraction=0.5, epoch_decay=0.5
    )
    rates = optimizer.create_schedule(config, steps_per_epoch=2)(np.arange(8))
    np.testing.assert_allclose(rates, [8, 8, 8, 8, 4, 4, 2, 2])


def test_weight_averaging_returns_mean_without_affecting_training(lines, tmp_path):
    constant_rate = {**SMALL, "optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0}
    constant_rate |= {"warmup_steps": 0, "decay_fraction": 0, "initial_range": 0.3}
    runs = {"two": {"epochs": 2}, "three": {}, "averaged": {"averaged_epochs": 2}}
    weights = []
    for name, extra_overrides in runs.items():
        manifest = train(
            tmp_path / name, lines, valid=lines, overrides=constant_rate | extra_overrides
        )
        assert manifest.training["best_epoch"] == extra_overrides.get("epochs", 3)
        weights.append(np.concatenate(tf_nlm.zoo.load(tmp_path / name).get_weights(), axis=None))
    np.testing.assert_allclose(weights[2], (weights[0] + weights[1]) / 2, atol=1e-6)


def test_varied_windows_cover_same_stream():
    stream = np.arange(1, 1000, dtype=np.int32)
    fixed = BpttBatches(stream, 0, 3, 8)
    varied = BpttBatches(stream, 0, 3, 8, np.random.default_rng(0))
    assert len(varied) == len(fixed)
    assert {labels.shape[1] for _, labels in varied} == {6, 8, 10}
    ids, labels = np.hstack([x["ids"] for x, _ in varied]), np.hstack([y for _, y in varied])
    np.testing.assert_array_equal(labels[labels != IGNORE], stream)
    np.testing.assert_array_equal(ids[labels != IGNORE], stream - 1)


@pytest.mark.slow
def test_recipe_trains_on_jax_without_tensorflow_and_model_loads(lines, text_file):
    code = "import sys, runpy; sys.modules['tensorflow'] = None; runpy.run_module('tf_nlm')"
    options = [f"--set={key}={value}" for key, value in SMALL.items()]
    output_directory = text_file.with_name("out")
    command = ["train", "rnnlm-ptb", "--train", text_file, "--out", output_directory]
    command += ["--save-every", 0, *options]
    run_command(sys.executable, "-c", code, *command, env={"KERAS_BACKEND": "jax"})
    jax_perplexity = tf_nlm.zoo.info(output_directory).scores["valid"]["perplexity"]
    assert jax_perplexity < 4
    assert tf_nlm.zoo.load(output_directory).perplexity(lines[114:]) == pytest.approx(
        jax_perplexity, rel=1e-5
    )


def test_fused_adamw_matches_keras_adamw(lines, tmp_path, monkeypatch):
    overrides = {**SMALL, "optimizer": "adamw", "clip_norm": 0.1, "epochs": 1}
    unfused = train(tmp_path / "plain", lines, overrides=overrides)
    monkeypatch.setattr(optimizer, "MIN_FUSED_PARAMETERS", 0)
    large_optimizer = optimizer.create_optimizer(TrainingConfig(optimizer="adamw"), 1, [])
    assert isinstance(large_optimizer, optimizer.FusedAdamW)
    fused = train(tmp_path / "fused", lines, overrides=overrides)
    assert fused.scores["valid"] == pytest.approx(unfused.scores["valid"], rel=1e-4)
