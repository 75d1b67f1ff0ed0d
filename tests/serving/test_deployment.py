import csv
import shlex

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

import tf_nlm


def get_instruction_blocks(export_directory):
    vectors = tf_nlm.vectors.WordVectors(["a", "b"], [[1, 0], [0, 1]])
    text = tf_nlm.serving.instructions(tf_nlm.serving.export(vectors, export_directory))
    return [block.partition("\n")[2] for block in text.split("\n\n")]


def test_instructions_publish_only_loopback_and_config_uses_container_path(tmp_path):
    docker, config, request = get_instruction_blocks(tmp_path / "my model")
    assert shlex.split(docker) == [
        *("docker", "run", "--rm", "-p", "127.0.0.1:8501:8501"),
        *("-v", f"{tmp_path}/my model:/models/my_model:ro"),
        *("-e", "MODEL_NAME=my_model", "tensorflow/serving"),
    ]
    (model,) = text_format.Parse(config, ModelServerConfig()).model_config_list.config
    assert (model.name, model.base_path) == ("my_model", "/models/my_model")
    assert shlex.split(request)[-1] == "http://localhost:8501/v1/models/my_model:predict"


def test_instructions_mount_path_with_colon(tmp_path):
    name = '12:30,"a"'
    arguments = shlex.split(get_instruction_blocks(tmp_path / name / "m")[0])
    (fields,) = csv.reader([arguments[arguments.index("--mount") + 1]])
    assert fields == ["type=bind", f"source={tmp_path / name}/m", "target=/models/m", "readonly"]
