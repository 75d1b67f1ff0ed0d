"""Finds and loads the compiled kernels."""

import functools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

LIBRARY_DIRECTORY = Path(__file__).parent
FILE_PREFIX = "_kernels_tf_"


@dataclass(frozen=True)
class Library:
    """The loaded op module, or the reason why it could not be loaded."""

    ops: Any = None
    load_error: str | None = None


def open_library(directory: Path) -> Library:
    """Loads the kernels in `directory` that were built for the running TensorFlow version."""
    version = "_".join(tf.__version__.split(".")[:2])
    path = directory / f"{FILE_PREFIX}{version}.so"
    if not path.exists():
        # Other builds are never loaded: code built for another ABI can crash the process.
        builds = directory.glob(f"{FILE_PREFIX}*.so")
        versions = " and ".join(p.stem.removeprefix(FILE_PREFIX).replace("_", ".") for p in builds)
        status = f"were built for TensorFlow {versions}" if versions else "were not built"
        return Library(
            load_error=f"the native kernels {status}; this is TensorFlow {tf.__version__}"
        )
    try:
        return Library(ops=tf.load_op_library(str(path)))
    except tf.errors.OpError as error:
        cause = f"do not load into TensorFlow {tf.__version__} ({error.message})"
        return Library(load_error=f"the native kernels {cause}")


@functools.cache
def load() -> Library:
    """Returns the kernels of this package, and warns once if they cannot be loaded."""
    library = open_library(LIBRARY_DIRECTORY)
    if library.load_error:
        warnings.warn(
            f"tf_nlm is using its slower portable ops: {library.load_error}. To build the kernels, "
            "run `pip install --force-reinstall .` in the tf_nlm source directory, on Linux with "
            "a C++17 compiler.",
            RuntimeWarning,
            stacklevel=2,
        )
    return library
