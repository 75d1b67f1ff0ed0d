"""Builds custom_ops/cuda by itself and calls it on PyTorch tensors."""

import ctypes
import subprocess
from ctypes import byref, c_bool, c_char_p, c_float, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
IGNORE_INDEX = -100
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


# These mirror custom_ops/cross_entropy.h.
class CrossEntropyOptions(ctypes.Structure):
    _fields_ = (("ignore_class", c_int64), ("label_smoothing", c_float), ("z_loss", c_float))


class SoftmaxCrossEntropyParams(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int64 * 2),
        ("options", CrossEntropyOptions),
        ("dtype", c_int),
        ("pointers", c_void_p * 2),
    )


class LinearCrossEntropyParams(ctypes.Structure):
    _fields_ = (
        ("sizes", c_int64 * 3),
        ("options", CrossEntropyOptions),
        ("dtype", c_int),
        ("pointers", c_void_p * 10),
    )


def build_library(output_directory: Path, architecture: str = "native") -> Path:
    """Compiles the kernels, with PyTorch's cuBLAS as a fallback for toolkits without one."""
    packages = Path(torch.__file__).parents[1] / "nvidia"
    flags = [f"-Xcompiler=-idirafter{h.parent}" for h in packages.glob("*/include/cublas_v2.h")]
    cublas = next(packages.glob("*/lib/libcublas.so.*"), None)
    if cublas:
        flags += [f"-L{cublas.parent}", f"-l:{cublas.name}", f"-Xlinker=-rpath={cublas.parent}"]
    else:
        flags += ["-lcublas"]
    library = output_directory / "kernels.so"
    sources = [f"{ROOT}/custom_ops/cuda/{name}" for name in ("kernels.cu", "blas.cc")]
    options = ["-std=c++17", "-O3", f"-arch={architecture}", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(["nvcc", *options, f"-I{ROOT}", *sources, *flags, "-o", library], check=True)
    return library


class Kernels:
    def __init__(self, library: Path) -> None:
        self.library = ctypes.CDLL(str(library))
        self.library.tf_nlm_get_chunk_size.restype = c_int64
        self.library.tf_nlm_get_workspace_bytes.restype = c_int64

    def softmax_cross_entropy(
        self, labels: Any, logits: Any, weights: Any, gradient: Any, **options: float
    ) -> list[Any]:
        """Returns the losses and the gradient of their weighted sum, which may alias `logits`."""

        def create_params(rows: Any) -> Any:
            loss_options = CrossEntropyOptions(IGNORE_INDEX, **options)
            dtype, pointers = DTYPES.index(rows.dtype), _get_pointers(labels, rows)
            return byref(
                SoftmaxCrossEntropyParams(tuple(rows.shape), loss_options, dtype, pointers)
            )

        losses = torch.empty_like(weights)
        self._call(
            "softmax_cross_entropy", logits, create_params(logits), *_get_pointers(losses, gradient)
        )
        self._call(
            "rescale_softmax_gradient",
            logits,
            create_params(gradient),
            *_get_pointers(weights, gradient),
        )
        return [losses, gradient]

    def linear_cross_entropy(
        self, labels: Any, hidden: Any, embeddings: Any, bias: Any, weights: Any, **options: float
    ) -> list[Any]:
        """Returns the losses and their weighted gradients for `hidden`, `embeddings` and `bias`."""
        outputs = [weights.new_empty(x.shape) for x in (labels, hidden, embeddings, bias)]
        params = LinearCrossEntropyParams(
            (len(labels), *embeddings.shape),
            CrossEntropyOptions(IGNORE_INDEX, **options),
            DTYPES.index(hidden.dtype),
            (
                *_get_pointers(labels, hidden, embeddings, bias, weights),
                None,
                *_get_pointers(*outputs),
            ),
        )
        chunk_size = c_int64(self.library.tf_nlm_get_chunk_size(byref(params)))
        workspace_bytes = self.library.tf_nlm_get_workspace_bytes(byref(params), chunk_size)
        workspace = hidden.new_empty(workspace_bytes, dtype=torch.uint8)
        allow_tf32 = c_bool(torch.backends.cuda.matmul.allow_tf32)
        self._call(
            "linear_cross_entropy",
            hidden,
            byref(params),
            chunk_size,
            *_get_pointers(workspace),
            allow_tf32,
        )
        return outputs

    def _call(self, name: str, tensor: Any, *arguments: Any) -> None:
        function = getattr(self.library, f"tf_nlm_{name}")
        function.restype = c_char_p
        stream = torch.cuda.current_stream().cuda_stream if tensor.is_cuda else None
        if error := function(c_void_p(stream), *arguments):
            raise RuntimeError(f"{name}: {error.decode()}")


def _get_pointers(*tensors: Any) -> tuple[c_void_p, ...]:
    return tuple(c_void_p(tensor.data_ptr()) for tensor in tensors)
