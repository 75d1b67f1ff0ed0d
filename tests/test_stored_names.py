"""Names and orders that stored files depend on, against a snapshot of version 0.1.0.

`tests/write_snapshot.py` wrote `snapshot.json` and the models and runs in `files.tar.xz`. A failure
here means that users' files no longer load: change the code, never the snapshot.
"""

import inspect
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import tf_nlm
from tests.stored_inputs import compute_outputs, create_tone, record_training_steps
from tf_nlm import zoo

SNAPSHOT_DIRECTORY = Path(__file__).parent / "stored/release-0.1.0"
SNAPSHOT = json.loads((SNAPSHOT_DIRECTORY / "snapshot.json").read_text())
TOLERANCE = {"rel": 1e-4, "abs": 1e-5}
VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def get_parameters(name):
    """Returns the named parameters of a registered object or of a class of `tf_nlm.text`."""
    value = keras.saving.get_registered_object(f"tf_nlm>{name}") or getattr(tf_nlm.text, name)
    parameters = inspect.signature(value).parameters.values()
    return [parameter for parameter in parameters if parameter.kind not in VARIADIC_KINDS]


def describe_parameters(name):
    parameters = get_parameters(name)
    return {
        "positional": [x.name for x in parameters if x.kind != x.KEYWORD_ONLY],
        "keyword_only": [x.name for x in parameters if x.kind == x.KEYWORD_ONLY],
        "required": [x.name for x in parameters if x.default is x.empty],
    }


def read_keras_arrays(path):
    with (
        zipfile.ZipFile(path) as archive,
        archive.open("model.weights.h5") as stream,
        h5py.File(stream) as file,
    ):
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}


def read_zoo_arrays(directory):
    return safetensors.numpy.load_file(directory / "weights.safetensors")


def describe_variables(model, arrays):
    """Identifies each of `model.variables` by the path in `arrays` that holds its random value.

    Seeds, metrics and recurrent state have no such value, and are identified by dtype and shape.
    """
    paths = {array.tobytes(): path for path, array in arrays.items() if array.any()}
    return [
        paths.get(np.asarray(variable).tobytes(), f"{variable.dtype}{list(variable.shape)}")
        for variable in model.variables
    ]


def compute_model_outputs(model, modality):
    if modality == "ids":
        return np.ravel(model(np.array([[3, 1, 4, 2]])))[-8:].tolist()
    if modality == "features":
        return np.ravel(model(np.sin(np.arange(32, dtype="float32")).reshape(8, 4)))[-8:].tolist()
    sources = {"text": "Ada saw Rome", "audio": create_tone("hi"), "image": Path("image.png")}
    return compute_outputs(model, sources[modality])


def describe_signatures(model, export_directory):
    """Returns a line for each input and output: the signature, the name and the dtype."""
    module = tf.saved_model.load(str(tf_nlm.serving.export(model, export_directory)))
    return sorted(
        f"{signature_name} {direction} {name} {spec.dtype.name}"
        for signature_name, signature in module.signatures.items()
        for direction, specs in (
            ("input", signature.structured_input_signature[1]),
            ("output", signature.structured_outputs),
        )
        for name, spec in specs.items()
    )


def run_training(name, run):
    """Calls `train` in the working directory. `run["examples"]` is a file's name or a list."""
    examples = run["examples"]
    if isinstance(examples, str):
        examples = tf_nlm.data.read_lines(examples)
    elif run["recipe"] == "recognizer":
        examples = [(create_tone(word), word) for word in examples]
    recipe = f"{run['recipe']}.toml"
    return tf_nlm.training.train(recipe, f"runs/{name}", train=examples, save_every=0, quiet=True)


def assert_arrays_equal(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, err_msg=name)


@pytest.fixture(scope="module", autouse=True)
def _enter_unpacked_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("snapshot")
    shutil.unpack_archive(SNAPSHOT_DIRECTORY / "files.tar.xz", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        yield


@pytest.mark.parametrize("name", SNAPSHOT["parameters"])
def test_constructor_keeps_parameters(name):
    actual, expected = describe_parameters(name), SNAPSHOT["parameters"][name]
    assert actual["positional"][: len(expected["positional"])] == expected["positional"]
    assert set(expected["keyword_only"]) <= {*actual["positional"], *actual["keyword_only"]}
    assert set(actual["required"]) <= set(expected["required"])


@pytest.mark.parametrize("name", SNAPSHOT["models"])
def test_keras_file_keeps_paths_variable_order_and_outputs(name, tmp_path):
    expected, path = SNAPSHOT["models"][name], f"models/{name}.keras"
    model, arrays = keras.saving.load_model(path), read_keras_arrays(path)
    assert describe_variables(model, arrays) == expected["variables"]
    model.save(tmp_path / "copy.keras")
    assert_arrays_equal(read_keras_arrays(tmp_path / "copy.keras"), arrays)
    outputs = compute_model_outputs(model, expected["modality"])
    assert outputs == pytest.approx(expected["outputs"], **TOLERANCE)


@pytest.mark.parametrize("name", [k for k, x in SNAPSHOT["models"].items() if "weight_names" in x])
def test_zoo_directory_keeps_weight_names_and_outputs(name, tmp_path):
    expected, directory = SNAPSHOT["models"][name], Path(f"models/{name}")
    model = zoo.load(directory)
    arrays = read_zoo_arrays(zoo.save(model, tmp_path / "copy"))
    assert sorted(arrays) == expected["weight_names"]
    assert_arrays_equal(arrays, read_zoo_arrays(directory))
    outputs = compute_model_outputs(model, expected["modality"])
    assert outputs == pytest.approx(expected["outputs"], **TOLERANCE)


@pytest.mark.parametrize("name", SNAPSHOT["finished_runs"])
def test_train_keeps_fingerprint(name):
    """`train` returns a finished run's manifest if the fingerprint matches, and raises if not."""
    run = SNAPSHOT["finished_runs"][name]
    with record_training_steps() as steps:
        assert run["fingerprint"] in run_training(name, run).training.values()
    assert not steps


@pytest.mark.parametrize("name", SNAPSHOT["interrupted_runs"])
def test_train_resumes_to_outputs_of_uninterrupted_run(name):
    run = SNAPSHOT["interrupted_runs"][name]
    with record_training_steps() as steps:
        run_training(name, run)
    assert len(steps) == run["remaining_steps"]
    outputs = compute_model_outputs(zoo.load(f"runs/{name}"), "text")
    assert outputs == pytest.approx(run["outputs"], **TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", SNAPSHOT["signatures"])
def test_export_keeps_signatures(name, tmp_path):
    actual = set(describe_signatures(zoo.load(f"models/{name}"), tmp_path / "export"))
    expected = set(SNAPSHOT["signatures"][name])
    assert expected <= actual
    # Over REST every input is required, so only a new signature may have a new input.
    signature_names = {line.split()[0] for line in expected}
    added = [line.split() for line in actual - expected]
    assert not [x for x in added if x[0] in signature_names and x[1] == "input"]
