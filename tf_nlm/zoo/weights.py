"""Weights as safetensors: lossless, or quantized for the bundled entries."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

SCALE_SUFFIX = ":scale"
MIN_INT8_SIZE = 50_000


def write_arrays(path: Path, arrays: Arrays, metadata: dict[str, str] | None = None) -> None:
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    path.write_bytes(safetensors.numpy.save(contiguous, metadata))


class ArrayFile:
    """An open safetensors file, which stays readable if its path is replaced.

    Opening it reads only the header: `shapes` and `metadata`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._report_corruption():
            self._file = safetensors.safe_open(path, "numpy")
        names = self._file.keys()
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}
        self.metadata: dict[str, str] = self._file.metadata() or {}

    def read_arrays(self) -> Arrays:
        """Returns the dequantized arrays."""
        with self._report_corruption():
            return dequantize_weights({name: self._file.get_tensor(name) for name in self.shapes})

    @contextlib.contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.path} is damaged: {error}") from error


def read_arrays(path: Path) -> tuple[Arrays, dict[str, str]]:
    """Returns the dequantized arrays and the metadata."""
    file = ArrayFile(path)
    return file.read_arrays(), file.metadata


def quantize_weights(arrays: Arrays) -> Arrays:
    """Converts large matrices to int8 with a scale per row, and other floats to float16."""
    quantized = {}
    for name, array in arrays.items():
        if array.ndim == 2 and array.size >= MIN_INT8_SIZE:
            scale = np.maximum(np.abs(array).max(axis=1, keepdims=True), 1e-30) / 127
            quantized[name] = np.round(array / scale).astype(np.int8)
            quantized[name + SCALE_SUFFIX] = scale
        else:
            quantized[name] = array.astype(np.float16) if array.dtype.kind == "f" else array
    return quantized


def dequantize_weights(arrays: Arrays) -> Arrays:
    return {
        name: array * arrays[name + SCALE_SUFFIX] if name + SCALE_SUFFIX in arrays else array
        for name, array in arrays.items()
        if not name.endswith(SCALE_SUFFIX)
    }


def get_weight_values(variables: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign_weights(variables: Mapping[str, Any], arrays: Arrays, origin: object) -> None:
    """Sets every variable, after checking every name and shape."""
    expected = {name: tuple(variable.shape) for name, variable in variables.items()}
    stored = {name: array.shape for name, array in arrays.items()}
    for name in sorted(expected.keys() | stored.keys()):
        if expected.get(name) != stored.get(name):
            raise ValueError(
                f"{origin} does not fit the network: {name} is {stored.get(name, 'missing')} there "
                f"and {expected.get(name, 'missing')} in the network"
            )
    for name, variable in variables.items():
        variable.assign(arrays[name].astype(variable.dtype, copy=False))
