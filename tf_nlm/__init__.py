"""Neural language models for TensorFlow and Keras 3.

Importing this package is fast: each subpackage, and TensorFlow, is imported on first use.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

if TYPE_CHECKING:
    from tf_nlm import (
        data,
        decoding,
        evaluation,
        layers,
        losses,
        models,
        ops,
        serving,
        tasks,
        text,
        training,
        vectors,
        zoo,
    )

__version__ = "0.2.0"
__all__ = [
    "data",
    "decoding",
    "evaluation",
    "layers",
    "losses",
    "models",
    "ops",
    "serving",
    "tasks",
    "text",
    "training",
    "vectors",
    "zoo",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


@wrapt.when_imported("keras")
def _register_with_keras(_keras: ModuleType) -> None:
    """Registers this package's classes for `keras.saving.load_model`, in either import order.

    This hook can run while a subpackage is partially imported. The subpackages below therefore
    import Keras before their own modules, and import from one another's modules, not packages.
    """
    for name in ("layers", "losses", "models", "tasks"):
        importlib.import_module(f"{__name__}.{name}")
