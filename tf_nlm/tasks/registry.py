"""Tasks by name, for recipes and zoo directories."""

from collections.abc import Mapping
from typing import Any

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.models.class_registry import (
    check_json_scalars,
    find_registered_class,
    get_parameter_names,
    get_registered_name,
)
from tf_nlm.tasks.network_task import NetworkTask

OBJECT_PARAMETERS = {"network", "encoder", "tokenizer", "source_tokenizer"}


def find_task_class(name: object) -> type[NetworkTask]:
    """Returns the task class of a name such as `"Classifier"` or `"my_package>MyTask"`."""
    return find_registered_class("task", str(name), NetworkTask)


def deserialize_task(config: Mapping[str, Any], network: Any, **tokenizers: Any) -> NetworkTask:
    """Creates a task from a `config` such as `{"name": "Classifier", "labels": [...]}`."""
    options = dict(config)
    name = options.pop("name", "")
    task_class = find_task_class(name)
    check_json_scalars(options)
    option_names = get_parameter_names(task_class, NetworkTask) - OBJECT_PARAMETERS
    for key in options.keys() - option_names:
        raise create_unknown_name_error(f"option of {name}", key, option_names)
    try:
        return task_class(network, **tokenizers, **options)
    except TypeError as error:
        raise ValueError(f"cannot create a {name}: {error}") from error


def serialize_task(model: NetworkTask) -> dict[str, Any]:
    """Returns the config for `deserialize_task`, without the training-only option `gradient`."""
    options = {key: value for key, value in model.get_task_config().items() if key != "gradient"}
    return {"name": get_registered_name(type(model)), **options}
