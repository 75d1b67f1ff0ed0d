"""Network serialization for recipes and model directories, which hold data and never code."""

from collections.abc import Mapping
from typing import Any

import keras

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.models.class_registry import (
    check_json_scalars,
    find_registered_class,
    get_parameter_names,
    get_registered_name,
)
from tf_nlm.models.network import Network

KERAS_KEYS = ("name", "trainable", "dtype")


def deserialize_network(description: Mapping[str, Any]) -> Network:
    """Creates a network from a description such as `{"name": "RNN", "width": 256}`.

    The name of a custom network is its `keras.saving.register_keras_serializable` name, such as
    `"my_package>MyNetwork"`.
    """
    options = dict(description)
    name = str(options.pop("name", ""))
    network_class = find_registered_class("network", name, Network)
    parts = {part: options.pop(part, None) for part in network_class.parts}
    for part, table in parts.items():
        if not isinstance(table, Mapping):
            raise ValueError(f"{name} needs a table for its {part}, written [network.{part}]")
    check_json_scalars(options)
    parameter_names = get_parameter_names(network_class, Network)
    for key in options.keys() - parameter_names:
        raise create_unknown_name_error(f"option of {name}", key, parameter_names)
    try:
        networks = {part: deserialize_network(config or {}) for part, config in parts.items()}
        return network_class(**options, **networks)
    except TypeError as error:
        raise ValueError(f"{name} cannot take the options {options}: {error}") from error


def serialize_network(network: Network) -> dict[str, Any]:
    """The inverse of `deserialize_network`."""
    name = get_registered_name(type(network))
    excluded = (*KERAS_KEYS, *network.parts)
    options = {key: value for key, value in network.get_config().items() if key not in excluded}
    check_json_scalars(options)
    parts = {part: serialize_network(getattr(network, part)) for part in network.parts}
    return {"name": name, **options, **parts}


def serialize_without_build_config(network: Network) -> dict[str, Any]:
    """Returns a Keras config without `build_config`: building requires a task's vocabulary."""
    config = keras.saving.serialize_keras_object(network)
    return {key: value for key, value in config.items() if key != "build_config"}
