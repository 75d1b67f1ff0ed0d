"""Training on replicas, and on workers over the loopback interface."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import ROOT, compute_relative_error, find_free_ports, run_command
from tf_nlm.training.cluster import Cluster

FAST_MODELS = ["language_model", "classifier"]
SLOW_MODELS = [
    factory.__name__ for factory in tiny.TRAINABLE if factory.__name__ not in FAST_MODELS
]
RECIPE = """
[network]
name = "RNN"
cell = "lstm"
width = 16

[training]
epochs = 8
batch_size = 5
sequence_length = 8
clip_norm = 0.1
"""


def create_tf_configs():
    cluster = {"worker": [f"localhost:{port}" for port in find_free_ports(2)]}
    tasks = [{"type": "worker", "index": index} for index in range(2)]
    return [json.dumps({"cluster": cluster, "task": task}) for task in tasks]


@pytest.fixture
def start_worker(tmp_path):
    """Starts a module as a worker process. Kills the remaining workers at teardown."""
    processes = []

    def start_worker(config, *command):
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as file:
            options = {"env": {**os.environ, "TF_CONFIG": config}, "cwd": ROOT, "stderr": file}
            processes.append(
                subprocess.Popen([sys.executable, "-m", *map(str, command)], **options)
            )
        processes[-1].read_log = log.read_text
        return processes[-1]

    yield start_worker
    for process in processes:
        process.kill()
        process.wait()


def wait_for_workers(*workers, status=0):
    for worker in workers:
        assert worker.wait(timeout=400) == status, worker.read_log()


@pytest.mark.parametrize(
    "names",
    [FAST_MODELS, pytest.param(SLOW_MODELS, marks=pytest.mark.slow)],
    ids=["quick", "others"],
)
def test_fit_on_replicas_and_workers_matches_single_device(names, start_worker, tmp_path):
    command = "tests.helpers.replicated"
    wait_for_workers(
        *[
            start_worker("{}", command, tmp_path / run_name, run_name, *names)
            for run_name in ("alone", "mirrored")
        ]
    )
    workers = enumerate(create_tf_configs())
    wait_for_workers(
        *[
            start_worker(config, command, tmp_path / str(i), "workers", *names)
            for i, config in workers
        ]
    )
    with np.load(tmp_path / "alone.npz") as expected:
        for run_name in ("mirrored", "0", "1"):
            with np.load(tmp_path / f"{run_name}.npz") as actual:
                errors = {
                    key: compute_relative_error(actual[key], expected[key]) for key in expected
                }
            assert max(errors.values()) < 1e-4, (run_name, errors)


@pytest.fixture
def command(text_file, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return ["tf_nlm", "train", tmp_path / "recipe.toml", "--train", text_file, "--out"]


def assert_matches_single_device(directory, command, cli):
    cli(*command[1:], directory.with_name("alone"))
    actual, expected = (
        tf_nlm.zoo.load(x).get_weights() for x in (directory, directory.with_name("alone"))
    )
    assert (
        compute_relative_error(
            np.concatenate(actual, axis=None), np.concatenate(expected, axis=None)
        )
        < 1e-3
    )


@pytest.mark.slow
def test_train_command_on_replicas_matches_single_device(command, cli, tmp_path):
    run_command(sys.executable, "-m", *command, tmp_path / "two", "--replicas", 2)
    assert_matches_single_device(tmp_path / "two", command, cli)


@pytest.mark.slow
@pytest.mark.parametrize("killed_index", [1, 0])
def test_training_finishes_after_killed_worker_restarts(
    killed_index, start_worker, command, cli, tmp_path
):
    output_directory, tf_configs = tmp_path / "out", create_tf_configs()
    workers = [
        start_worker(config, *command, output_directory, "--save-every", 0) for config in tf_configs
    ]
    while "epoch 2/" not in workers[0].read_log() and workers[0].poll() is None:
        time.sleep(0.02)
    time.sleep(0.1)
    workers[killed_index].kill()
    assert workers[killed_index].wait() == -signal.SIGKILL
    workers[killed_index] = start_worker(tf_configs[killed_index], *command, output_directory)
    wait_for_workers(*workers)
    assert "resuming from" in workers[0].read_log()
    assert "starting again" in workers[1 - killed_index].read_log()
    assert "epoch" not in workers[1].read_log()
    assert_matches_single_device(output_directory, command, cli)


@pytest.mark.slow
def test_workers_with_different_options_report_error(start_worker, command, tmp_path):
    tf_configs = enumerate(create_tf_configs())
    workers = [
        start_worker(config, *command, tmp_path / "out", "--seed", i) for i, config in tf_configs
    ]
    wait_for_workers(*workers, status=2)
    assert all("the workers differ" in worker.read_log() for worker in workers)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "does not describe"),
        ('{"cluster": {"worker": ["a:1"]}}', "task"),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}', "no worker 1"),
        ('{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker"}}', "job ps"),
    ],
)
def test_invalid_tf_config_raises_value_error(config, message, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(ValueError, match=message):
        Cluster()
