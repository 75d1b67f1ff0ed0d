"""Checkpoints in the format of the transformers library, with one converter per `model_type`."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tf_nlm.layers.skip_initialization import skip_initialization
from tf_nlm.zoo.importers.hub import CONFIG, fetch_repository, has_weights, read_json
from tf_nlm.zoo.importers.hugging_face import bert, converter, gpt2, resnet

CONVERTERS: dict[str, type[converter.Converter]] = {
    "gpt2": gpt2.GPT2Converter,
    "bert": bert.BERTConverter,
    "resnet": resnet.ResNetConverter,
}


def read_uri(uri: str) -> Any:
    directory = fetch_repository(uri, with_weights=False)
    if not has_weights(directory):  # Unsupported settings are rejected before a large download.
        with _report_corruption(uri):
            _create_converter(directory, uri).check_settings()
    return read_directory(fetch_repository(uri, with_weights=True), uri)


def read_directory(directory: Path, origin: object) -> Any:
    with _report_corruption(origin), skip_initialization():
        return _create_converter(directory, origin).read_model()


def _create_converter(directory: Path, origin: object) -> converter.Converter:
    config, model_type = read_json(directory / CONFIG), None
    if isinstance(config, dict):
        model_type = config.get("model_type", config.get("architecture"))
    for name, converter_class in CONVERTERS.items():
        if re.fullmatch(name + converter_class.model_type_suffix, str(model_type)):
            return converter_class(directory, config, origin)
    *names, last_name = CONVERTERS
    raise ValueError(
        f"{origin} is a model of type {model_type!r}; only {', '.join(names)} and {last_name} are "
        "supported"
    )


@contextlib.contextmanager
def _report_corruption(origin: object) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{origin} is damaged: {error!r}") from error
