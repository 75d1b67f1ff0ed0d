"""Selects the native or the portable implementation each time an op is called or traced."""

import contextlib
import contextvars
import os
from collections.abc import Iterator

import keras

from tf_nlm.ops.fork_guard import check_not_forked
from tf_nlm.ops.tensors import Tensor

KERNEL_CHOICES = ("auto", "portable", "cuda")

_is_portable_forced = contextvars.ContextVar("is_portable_forced", default=False)


@contextlib.contextmanager
def use_portable() -> Iterator[None]:
    """Returns a context manager in which the ops run, or are traced, as built-in ops."""
    token = _is_portable_forced.set(True)
    try:
        yield
    finally:
        _is_portable_forced.reset(token)


def get_requested_kernels() -> str:
    """Returns the validated value of `TF_NLM_KERNELS`, which defaults to `"auto"`."""
    choice = os.environ.get("TF_NLM_KERNELS") or "auto"
    if choice not in KERNEL_CHOICES:
        raise ValueError(
            f"TF_NLM_KERNELS must be one of {', '.join(KERNEL_CHOICES)}. Received: {choice!r}"
        )
    return choice


def _is_portable_requested() -> bool:
    return _is_portable_forced.get() or get_requested_kernels() == "portable"


def get_fallback_reason() -> str | None:
    """Returns why the current call or trace uses the portable ops, or None if it is native."""
    if keras.backend.backend() != "tensorflow":
        return f"the Keras backend is {keras.backend.backend()}"
    if _is_portable_requested():
        return "it was requested"
    from tf_nlm.ops import runtime

    return runtime.get_unavailable_reason(allow_gpu=get_requested_kernels() == "cuda")


def can_use_cpu_kernel(values: Tensor) -> bool:
    """Returns whether the kernels that support only float32 on a CPU can process `values`."""
    if keras.backend.standardize_dtype(values.dtype) != "float32" or get_fallback_reason():
        return False
    return not (get_requested_kernels() == "cuda" and has_gpu())


def has_library() -> bool:
    """Returns whether CPU-only ops can use their native kernels, even if a GPU is visible."""
    from tf_nlm.ops import library

    check_not_forked()
    return not _is_portable_requested() and not library.load().load_error


def requires_builtin_ops() -> bool:
    """Returns whether the current call or trace must avoid platform-specific ops."""
    if _is_portable_forced.get():
        return True
    if keras.backend.backend() != "tensorflow":
        return False
    from tf_nlm.ops import runtime

    return runtime.get_tracing_restriction() is not None


def has_gpu() -> bool:
    return any(name.startswith("gpu") for name in keras.distribution.list_devices())


def is_exporting() -> bool:
    """Returns whether the current trace is part of `tf_nlm.serving.export`."""
    if not _is_portable_forced.get() or keras.backend.backend() != "tensorflow":
        return False
    from tf_nlm.ops import runtime

    return runtime.is_saving()
