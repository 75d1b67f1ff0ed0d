"""Warm-up requests, which a server runs at load time to reduce first-request latency."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

WARM_UP_PATH = "assets.extra/tf_serving_warmup_requests"

Requests = Mapping[str, Mapping[str, bytes]]
"""Maps each signature name to one row of each of its inputs."""


def write_requests(export_directory: Path, model_name: str, requests: Requests) -> None:
    (export_directory / WARM_UP_PATH).parent.mkdir()
    with tf.io.TFRecordWriter(str(export_directory / WARM_UP_PATH)) as writer:
        for signature, inputs in requests.items():
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.name = model_name
            request.model_spec.signature_name = signature
            for name, row in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto([row], tf.string))
            writer.write(log.SerializeToString())


def read_requests(export_directory: Path) -> Requests:
    # TFRecordDataset treats a path with brackets as a pattern, and has no escape syntax.
    with tempfile.TemporaryDirectory() as directory:
        copy_path = shutil.copyfile(export_directory / WARM_UP_PATH, Path(directory, "requests"))
        records = list(tf.data.TFRecordDataset(str(copy_path)).as_numpy_iterator())
    requests = (PredictionLog.FromString(record).predict_log.request for record in records)
    return {
        request.model_spec.signature_name: {
            name: tensor.string_val[0] for name, tensor in request.inputs.items()
        }
        for request in requests
    }
