"""Queries of TensorFlow's runtime that decide whether a native op can run."""

from typing import Any

import tensorflow as tf

# No public API tells how a graph will be run. TensorFlow's version is pinned; tests cover each.
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext
from tensorflow.python.saved_model.save_context import in_save_context

from tf_nlm.ops import cuda_support, library
from tf_nlm.ops.tensors import Tensor


def is_saving() -> bool:
    return bool(in_save_context())


def get_tracing_restriction() -> str | None:
    """Returns why the current trace cannot contain custom ops, or None if it can."""
    if is_saving():
        return "an export may contain only built-in ops"
    return "XLA cannot compile a custom op" if _is_compiling() else None


def get_unavailable_reason(allow_gpu: bool) -> str | None:
    """Returns why the current call or trace cannot use the native kernels, or None if it can."""
    if reason := get_tracing_restriction() or library.load().load_error:
        return reason
    if _has_gpu() and not allow_gpu:
        return "there is a GPU, and the CUDA kernels are off unless TF_NLM_KERNELS=cuda"
    if _has_gpu() and not has_cuda_kernels():
        return "there is a GPU, and the library was built without nvcc"
    return cuda_support.get_fallback_reason() if _has_gpu() else None


def has_cuda_kernels() -> bool:
    kernels = get_registered_kernels_for_op("TfNlmLinearCrossEntropy").kernel
    return any(kernel.device_type == "GPU" for kernel in kernels)


def get_instruction_sets() -> tuple[str, list[str]]:
    """Returns the selected CPU instruction set and all that this processor supports."""
    selected, supported = library.load().ops.tf_nlm_instruction_sets()
    return selected.numpy().decode(), [name.decode() for name in supported.numpy()]


def may_need_gradients() -> bool:
    """Returns true under a tape, and in a graph, where the kernel skips unused outputs itself."""
    return bool(not tf.executing_eagerly() or could_possibly_record())


def validate_labels(labels: Tensor, vocabulary_size: Tensor, ignore_class: int) -> Tensor:
    """Raises the kernels' out-of-range label error in the portable ops, except under XLA."""
    if _is_compiling():
        return labels
    is_out_of_range = (labels < 0) | (labels >= tf.cast(vocabulary_size, labels.dtype))
    is_invalid = is_out_of_range & (labels != ignore_class)
    message = ["labels outside the vocabulary:", labels[is_invalid]]
    message += ["vocabulary size:", vocabulary_size]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(is_invalid), message)]):
        return tf.identity(labels)


@tf.RegisterGradient("TfNlmSoftmaxCrossEntropy")
@tf.RegisterGradient("TfNlmSoftmaxCrossEntropyGrad")
@tf.RegisterGradient("TfNlmLinearCrossEntropy")
@tf.RegisterGradient("TfNlmLstm")
@tf.RegisterGradient("TfNlmLstmGrad")
@tf.RegisterGradient("TfNlmAttentionGrad")
def _reject_second_derivative(op: Any, *grad_outputs: Tensor | None) -> list[Tensor | None]:
    """Asserts that the upstream gradients are zero.

    Only a second derivative bypasses `tf.custom_gradient` and reaches the ops themselves. This
    cannot simply raise: a persistent tape traces it in advance, and then feeds it zeros.
    """
    is_nonzero = [tf.reduce_any(grad != 0) for grad in grad_outputs if grad is not None]
    message = ["the native ops have no second derivative; see tf_nlm.ops.use_portable"]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(is_nonzero), message)]):
        return [tf.identity(tf.zeros_like(x)) if x.dtype.is_floating else None for x in op.inputs]


def _is_compiling() -> bool:
    get_graph = tf.compat.v1.get_default_graph
    return not tf.executing_eagerly() and bool(GraphOrParentsInXlaContext(get_graph()))


def is_on_cpu() -> bool:
    return not _has_gpu() or "CPU" in tf.constant(0.0).device


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))
