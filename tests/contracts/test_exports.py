"""The contract of every export: a tiny model of each task, and in slow tests each zoo entry."""

import json
import os
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import tf_nlm
from tests.helpers import tiny
from tests.helpers.c_api import Runtime, needs_text_ops
from tests.helpers.support import (
    find_free_ports,
    get_graph_nodes,
    read_export,
    run_command,
    scale_weights,
)
from tf_nlm import tasks
from tf_nlm.serving.signatures.base import MAX_TEXT_BYTES
from tf_nlm.vectors import WordVectors

TEXTS = ["Then Ann Lee left Rome .", "ein Hund", "Zoë saw  你好 in New York , so Bob left Oslo"]
NOT_UTF8 = os.fsdecode(b"caf\xe9")
REST_TYPES = (tf.string, tf.float32, tf.float64, tf.int32, tf.int64, tf.bool)
THREAD_COUNT = 4
LONG_TEXT = " ".join(tiny.LINES * 6)
"""Several windows of each tiny Transformer."""
SLOW_MODELS = ["gpt", "listener", "bidirectional"]
MODELS = [name for name in (*tiny.FACTORIES, "captioner") if name not in SLOW_MODELS]
MODELS += [pytest.param(name, marks=pytest.mark.slow) for name in SLOW_MODELS]
ENTRY_MARKS = [pytest.mark.slow, pytest.mark.dataset, pytest.mark.network]
MODELS += [pytest.param(name, marks=ENTRY_MARKS) for name in tf_nlm.zoo.list()]


class Export(NamedTuple):
    model: Any
    directory: Path
    sample_rows: list
    edge_case_rows: list
    """An empty row, which may be valid, followed by invalid rows."""

    @property
    def signatures(self):
        definitions = read_export(self.directory).signature_def
        return {
            name: definitions[name] for name in sorted(definitions) if not name.startswith("__")
        }


def create_input_rows(model, directory):
    (directory / "large").write_bytes(b"a" * (MAX_TEXT_BYTES + 1))
    modality = "text" if isinstance(model, WordVectors) else model.network.modality
    if modality == "text":
        sample_rows = model.words[:3] if isinstance(model, WordVectors) else [*TEXTS, LONG_TEXT]
        if getattr(model, "by_sentence", False):  # It limits the length of each sentence.
            sample_rows[-1] = ". ".join(tiny.LINES * 6)
        if isinstance(model, tasks.MaskedLanguageModel):
            sample_rows = [f"{text} [MASK]" for text in sample_rows]
        return sample_rows, ["", NOT_UTF8, directory / "large"]
    if modality == "image":
        sample_rows = [directory / "small.jpg", directory / "wide.png"]
        for path, size in zip(sample_rows, [(40, 40), (300, 90)], strict=True):
            Image.effect_mandelbrot(size, (-2, -1, 1, 1), 30).convert("RGB").save(path)
    else:
        sample_rows = [directory / "short.wav", directory / "long.wav"]
        for path, words in zip(sample_rows, ["hi", "lo hi " * 12], strict=True):
            soundfile.write(path, *tiny.create_tone(words))
    # With its header and trailer intact, a corrupt image reaches TensorFlow's decoder.
    content = sample_rows[1].read_bytes()
    (directory / "damaged").write_bytes(content[:100] + content[200:])
    with (directory / "large").open("wb") as file:
        file.truncate(2**25 + 1)
    return sample_rows, ["", NOT_UTF8, directory / "damaged", directory / "large"]


@pytest.fixture(scope="module", params=MODELS)
def export(request, tmp_path_factory):
    keras.utils.set_random_seed(0)
    directory = tmp_path_factory.mktemp("export")
    name = request.param
    if name in tf_nlm.zoo.list():
        model = tf_nlm.zoo.load(name)
    else:
        model = tiny.captioner() if name == "captioner" else tiny.FACTORIES[name]()[0]
        model = model if name == "vectors" else scale_weights(model, 3)
    yield Export(
        model,
        tf_nlm.serving.export(model, directory / "my model"),
        *create_input_rows(model, directory),
    )
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def legacy_runtime(tmp_path_factory):
    return Runtime(tmp_path_factory.mktemp("older"), is_older=True)


def compute_python_outputs(model, signature, rows):
    """Returns a subset of the signature's outputs, each as a list with one value per row."""
    if isinstance(model, WordVectors):
        words = [[word for word, _ in model.most_similar(row)] for row in rows]
        return {"embedding": [model[row] for row in rows]} | (
            {} if signature == "embed" else {"words": words}
        )
    match model, signature:
        case tasks.LanguageModel(), "generate":
            return {"text": model.generate(rows)}
        case tasks.LanguageModel(), "next_token":
            starts = [model.tokenizer.eos_id] * model.runner.has_prompt_start_token
            ids = [
                [*starts, *model.tokenizer.encode(row)] or [model.tokenizer.eos_id] for row in rows
            ]
            logits = [model([row_ids])[0, -1] for row_ids in ids]
            return {"log_probs": tf.math.top_k(tf.nn.log_softmax(logits), 10).values.numpy()}
        case tasks.LanguageModel(), _:
            return {"log_prob": model.score(rows)}
        case tasks.MaskedLanguageModel(), "serving_default":
            return {
                "tokens": [
                    [x.token for x in candidates] for candidates in model.fill_mask(rows, 10)
                ]
            }
        case tasks.Classifier(), _:
            texts = list(zip(rows, rows, strict=True)) if signature == "pair" else rows
            return {"label": model.classify(texts), "probabilities": model.probabilities(texts)}
        case tasks.Tagger(), _:
            entities = model.tag(rows)
            return {
                f"{x}s": [[getattr(e, x) for e in y] for y in entities] for x in ("label", "end")
            }
        case tasks.Seq2Seq(), _:
            return {"text": getattr(model, model.preprocessor.method_name)(rows)}
        case tasks.SpeechRecognizer(), _:
            return {"text": model.transcribe(rows)}
        case tasks.TriggerWordDetector(), _:
            return {"times": list(map(model.detect, rows))}
    return {"embedding": model.embed(rows)}


def split_rows(result):
    """Returns one dictionary per row, without the padding of outputs that have a `count`."""
    row_count = len(result["status"])
    rows = [
        {k: np.reshape(x, (row_count, -1))[i] for k, x in result.items()} for i in range(row_count)
    ]
    for row in rows:
        if "count" in row:
            row |= {k: row[k][: int(row["count"][0])] for k in row.keys() - {"count", "status"}}
    return rows


def assert_outputs_match(actual, expected, signature):
    for name, values in expected.items():
        if signature.outputs[name].dtype == tf.string:
            assert list(actual[name]) == list(np.ravel(values)), name
        else:
            assert np.isfinite(np.float32(actual[name])).all()  # JSON has no other numbers.
            expected_values = np.float32(values).ravel()
            np.testing.assert_allclose(
                np.float32(actual[name]), expected_values, 2e-4, 2e-4, err_msg=name
            )


def select_valid_rows(export, signature):
    """Excludes `LONG_TEXT` where the Python method raises an error for it."""
    model = export.model
    is_prompt = signature in ("generate", "next_token") and model.max_length
    is_sentence = isinstance(model, tasks.Seq2Seq) and model.max_length < 100
    if (is_prompt and model.max_length < 1000) or is_sentence:
        return [row for row in export.sample_rows if row != LONG_TEXT]
    return export.sample_rows


def assert_export_matches_python(export, runtime, thread_count):
    rows = [*export.edge_case_rows[:2], *export.sample_rows, *export.edge_case_rows[2:]]
    for name, signature in export.signatures.items():
        batched, *concurrent_results = map(
            split_rows, runtime.runs(export.directory, name, rows, thread_count)
        )
        valid_rows = select_valid_rows(export, name)
        valid_results = batched[2:][: len(valid_rows)]
        is_ok = [row["status"][0] == "ok" for row in batched]
        assert is_ok[1:] == [row in valid_rows for row in rows[1:]]
        for output, values in compute_python_outputs(export.model, name, valid_rows).items():
            for actual, expected in zip(valid_results, values, strict=True):
                assert_outputs_match(actual, {output: expected}, signature)
        repeated = [row for result in concurrent_results for row in result]
        for actual, expected in zip(repeated, batched * 2 * thread_count, strict=True):
            assert_outputs_match(actual, expected, signature)


def test_export_has_builtin_ops_and_supports_rest_and_batching(export):
    graph = read_export(export.directory).graph_def
    functions = {function.signature.name for function in graph.library.function}
    ops = {node.op for node in get_graph_nodes(graph)} - functions
    assert {op for op in ops if not hasattr(tf.raw_ops, op)} <= {"WordpieceTokenizeWithOffsets"}
    assert not [op for op in ops if op.startswith(("Xla", "Cudnn")) or "PyFunc" in op]
    assert not any(
        x.attr["_XlaMustCompile"].b for x in [*get_graph_nodes(graph), *graph.library.function]
    )
    for signature in export.signatures.values():
        for tensor in signature.inputs.values():
            assert (tensor.dtype, len(tensor.tensor_shape.dim)) == (tf.string, 1)
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert tensor.tensor_shape.dim[0].size == -1
            assert all(dimension.size > 0 for dimension in tensor.tensor_shape.dim[1:])
            assert tf.as_dtype(tensor.dtype) in REST_TYPES


def test_export_matches_python_with_invalid_rows_and_threads(export, serve):
    is_large = (export.directory / "variables/variables.data-00000-of-00001").stat().st_size > 1e8
    assert_export_matches_python(export, serve, 2 if is_large else THREAD_COUNT)


@pytest.mark.slow
def test_export_matches_python_on_tensorflow_2_19(export, legacy_runtime):
    if not needs_text_ops(export.directory):
        assert_export_matches_python(export, legacy_runtime, thread_count=0)
    else:  # The C library lacks this op, which the server includes.
        with pytest.raises(AssertionError, match="WordpieceTokenizeWithOffsets"):
            legacy_runtime(export.directory, "serving_default", export.sample_rows)


@pytest.fixture(scope="module")
def saved_model(export):
    return tf.saved_model.load(export.directory)


def test_export_outputs_of_split_batch_concatenate_to_python_results(export, saved_model):
    """As in a server with `enable_large_batch_splitting`: short, long, empty and blank calls."""
    for name, signature in export.signatures.items():
        rows = select_valid_rows(export, name)
        encoded = [row.read_bytes() if isinstance(row, Path) else row.encode() for row in rows]
        calls = [
            saved_model.signatures[name](
                **dict.fromkeys(signature.inputs, tf.constant(part, tf.string))
            )
            for part in (encoded[:1], [], encoded[1:-1], encoded[-1:], [b""])
        ]
        outputs = {key: np.concatenate([call[key] for call in calls]) for key in signature.outputs}
        outputs = {
            key: np.char.decode(x.astype(bytes)) if x.dtype == object else x
            for key, x in outputs.items()
        }
        *actual, blank = split_rows(outputs)
        if blank["status"] == ["ok"]:
            rows, actual = [*rows, ""], [*actual, blank]
        for output, values in compute_python_outputs(export.model, name, rows).items():
            for row, expected in zip(actual, values, strict=True):
                assert_outputs_match(row, {output: expected, "status": "ok"}, signature)


def test_export_runs_warm_up_requests_and_empty_batch(export, saved_model):
    path = export.directory / "assets.extra/tf_serving_warmup_requests"
    logs = [PredictionLog.FromString(x.numpy()) for x in tf.data.TFRecordDataset(str(path))]
    requests = {
        log.predict_log.request.model_spec.signature_name: log.predict_log.request for log in logs
    }
    assert requests.keys() == export.signatures.keys()
    for name, request in requests.items():
        inputs = {key: tf.constant(tf.make_ndarray(x)) for key, x in request.inputs.items()}
        assert saved_model.signatures[name](**inputs)["status"].numpy().tolist() == [b"ok"]
        empty_outputs = saved_model.signatures[name](**{key: x[:0] for key, x in inputs.items()})
        assert {len(output) for output in empty_outputs.values()} == {0}


def get_instruction_blocks(export):
    parts = tf_nlm.serving.instructions(export.directory).split("\n\n")
    return [part.partition("\n")[2] for part in parts]


def run_request(command, export, directory, env=None):
    for name in ("sound.wav", "photo.jpg"):
        if isinstance(export.sample_rows[0], Path):
            shutil.copy(export.sample_rows[0], directory / name)
    return json.loads(run_command("sh", "-c", command, cwd=directory, env=env).stdout)


def test_instructions_request_is_valid_shell_and_json(export, tmp_path):
    request = get_instruction_blocks(export)[-1]
    mock_curl = 'curl() { if [ "$2" = @- ]; then tr -d "\\n"; else printf %s "$2"; fi; }; '
    (row,) = run_request(mock_curl + request, export, tmp_path)["instances"]
    assert isinstance(row, str) or row["b64"].startswith(("UklG", "/9j/"))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="no server on the PATH")
def test_export_runs_on_real_server(export, tmp_path):
    rest_port, grpc_port = find_free_ports(2)
    request = get_instruction_blocks(export)[-1].replace("8501", str(rest_port))
    server_command = [
        *("tensorflow_model_server", f"--rest_api_port={rest_port}", f"--port={grpc_port}"),
        *("--model_name=my_model", f"--model_base_path={export.directory.parent}"),
    ]
    with subprocess.Popen([*server_command, "--enable_batching"]) as process:
        try:
            url = f"http://localhost:{rest_port}/v1/models/my_model"
            deadline = time.time() + 300
            while process.poll() is None and time.time() < deadline and not is_model_available(url):
                time.sleep(0.2)
            (prediction,) = run_request(request, export, tmp_path)["predictions"]
        finally:
            process.terminate()
    assert prediction["status"] == "ok"
    assert prediction.keys() == export.signatures["serving_default"].outputs.keys()


def is_model_available(url):
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return b"AVAILABLE" in response.read()
    except OSError:
        return False
