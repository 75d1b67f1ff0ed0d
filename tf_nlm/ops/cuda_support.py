"""Checks that the CUDA kernels can run on this machine's GPUs and driver."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tf_nlm.ops import library

MIN_COMPUTE_CAPABILITY = (8, 0)  # The oldest of CUDA_TARGETS in setup.py.


def find_unsupported_reason() -> str | None:
    """Returns why some visible GPU cannot run the library's CUDA kernels, or None if all can."""
    for gpu in tf.config.get_visible_devices("GPU"):
        capability = tf.config.experimental.get_device_details(gpu).get("compute_capability")
        if capability and capability < MIN_COMPUTE_CAPABILITY:
            return (
                "the CUDA kernels need compute capability "
                f"{_format_capability(MIN_COMPUTE_CAPABILITY)} or higher, "
                f"and {gpu.name} has {_format_capability(capability)}"
            )
    # A new thread runs eagerly, outside the caller's graph, gradient tape and device scope.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_find_launch_error).result()


@functools.cache
def get_fallback_reason() -> str | None:
    """Returns `find_unsupported_reason()`, which is computed and warned about once per process."""
    if reason := find_unsupported_reason():
        warnings.warn(
            f"TF_NLM_KERNELS=cuda is set, but tf_nlm is using its portable ops: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    return reason


def _find_launch_error() -> str | None:
    """Launches a kernel on each GPU, and returns a description of the first failure or None.

    The library links its own CUDA runtime, which may need a newer driver than TensorFlow's. Only a
    launch tests that runtime, and the driver's compilation of PTX for a newer GPU.
    """
    for gpu in tf.config.list_logical_devices("GPU"):
        try:
            with tf.device(gpu.name):
                outputs = library.load().ops.tf_nlm_softmax_cross_entropy(
                    tf.zeros([1], tf.int64), tf.zeros([1, 2]), with_gradients=False
                )
                outputs.losses.numpy()
        except tf.errors.InternalError as error:
            cause = error.message.rpartition("}} ")[2]
            return (
                f"the CUDA kernels do not launch on {gpu.name} ({cause}); update the NVIDIA "
                "driver, or reinstall tf_nlm with an nvcc that the driver supports"
            )
    return None


def _format_capability(capability: tuple[int, int]) -> str:
    return f"{capability[0]}.{capability[1]}"
