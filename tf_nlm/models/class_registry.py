"""Finds networks and tasks by name in Keras's registry, which plugins extend."""

import importlib.metadata
import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import keras

from tf_nlm.common.validation import create_unknown_name_error

PACKAGE_PREFIX = "tf_nlm>"
PLUGIN_ENTRY_POINT_GROUP = "tf_nlm.plugins"
Base = TypeVar("Base")


def find_registered_class(kind: str, name: str, base: type[Base]) -> type[Base]:
    """Returns the subclass of `base` registered as `name`. `kind` describes it in errors."""
    import_plugins(name)
    classes = {
        registered_name.removeprefix(PACKAGE_PREFIX): value
        for registered_name, value in keras.saving.get_custom_objects().items()
        if isinstance(value, type) and issubclass(value, base)
    }
    if name in classes:
        return classes[name]
    if ">" in name and not name.startswith(PACKAGE_PREFIX):
        raise ValueError(
            f"unknown {kind} {name!r}; import the package that registers it, or list it in "
            "$TF_NLM_PLUGINS"
        )
    raise create_unknown_name_error(kind, name, classes)


def get_registered_name(cls: type) -> str:
    """The inverse of `find_registered_class`. A subclass must be registered separately."""
    name: str = keras.saving.get_registered_name(cls)
    if keras.saving.get_registered_object(name) is not cls:
        raise ValueError(
            f"decorate {name} with keras.saving.register_keras_serializable to save it"
        )
    return name.removeprefix(PACKAGE_PREFIX)


def get_parameter_names(cls: type, base: type) -> set[str]:
    """Returns the named constructor parameters of `cls` and of its ancestors down to `base`."""
    return {
        parameter.name
        for ancestor in cls.__mro__
        if issubclass(ancestor, base)
        for parameter in list(inspect.signature(ancestor.__init__).parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def import_plugins(name: object) -> None:
    """Imports the installed and listed plugins if `name` is an unregistered third-party class.

    `name` comes from an untrusted file, so it never selects the module to import.
    """
    if ">" in str(name) and keras.saving.get_registered_object(str(name)) is None:
        installed = [
            entry_point.module
            for entry_point in importlib.metadata.entry_points(group=PLUGIN_ENTRY_POINT_GROUP)
        ]
        for module in [*installed, *os.environ.get("TF_NLM_PLUGINS", "").replace(",", " ").split()]:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise ValueError(f"the plugin {module} cannot be imported: {error}") from error


def check_json_scalars(options: Mapping[str, Any]) -> None:
    """Rejects nested mappings, which Keras would deserialize into the class that they name."""
    for key, value in options.items():
        values = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | int | float | None) for item in values):
            raise ValueError(
                f"the option {key} must be a number, a string or a list of those. "
                f"Received: {value!r:.80}"
            )
