"""Generates the commands and the config that serve an export."""

import json
import os
import re
import shlex
from pathlib import Path

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.serving.warm_up import read_requests

REST_PORT = 8501
CONFIG_NAME = "models.config"
SAMPLE_FILES = {"audio": "sound.wav", "image": "photo.jpg"}


def get_model_name(base_directory: Path) -> str:
    """Returns the name of `base_directory`, reduced to URL-safe characters."""
    return (
        re.sub(r"[^\w-]+", "_", base_directory.resolve().name, flags=re.ASCII).strip("_") or "model"
    )


def instructions(export: str | os.PathLike[str]) -> str:
    """Returns the Docker command, the model config and a sample request for an exported version.

    The command publishes the REST port on the loopback interface only. A bare
    `tensorflow_model_server` has no flag for that, so no command for it is given.

    Args:
        export: The version directory that `tf_nlm.serving.export` returned.
    """
    base_directory = to_local_path(export).resolve().parent
    name = get_model_name(base_directory)
    config = ModelServerConfig()
    container_path = f"/models/{name}"
    config.model_config_list.config.add(
        name=name, base_path=container_path, model_platform="tensorflow"
    )
    docker_command = [
        *("docker", "run", "--rm", "-p", f"127.0.0.1:{REST_PORT}:{REST_PORT}"),
        *_create_mount_arguments(base_directory, container_path),
        *("-e", f"MODEL_NAME={name}", "tensorflow/serving"),
    ]
    config_title = (
        f'To serve several models, save their configs as {CONFIG_NAME}, add -v "$PWD/{CONFIG_NAME}:'
        f"/{CONFIG_NAME}:ro\" and each model's mount before the image name, and add "
        f"--model_config_file=/{CONFIG_NAME} after it"
    )
    url = f"http://localhost:{REST_PORT}/v1/models/{name}:predict"
    ((input_name, sample),) = read_requests(to_local_path(export))["serving_default"].items()
    if input_name in SAMPLE_FILES:
        prefix, suffix = """printf '{"instances": [{"b64": "'""", """printf '"}]}'"""
        command = f"({prefix}; base64 < {SAMPLE_FILES[input_name]}; {suffix}) | curl -d @- {url}"
    else:
        command = shlex.join(["curl", "-d", json.dumps({"instances": [sample.decode()]}), url])
    sections = {
        "Serve it in Docker": shlex.join(docker_command),
        config_title: text_format.MessageToString(config),
        "Then call it": command,
    }
    return "\n\n".join(f"# {title}:\n{text.strip()}" for title, text in sections.items())


def _create_mount_arguments(host_path: Path, container_path: str) -> list[str]:
    if ":" not in str(host_path):
        return ["-v", f"{host_path}:{container_path}:ro"]
    # `-v` cannot escape a colon. The value of `--mount` is a CSV row.
    source = str(host_path).replace('"', '""')
    return ["--mount", f'type=bind,"source={source}",target={container_path},readonly']
