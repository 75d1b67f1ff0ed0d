"""The cross-entropy implementations, each wrapped as a step that can be timed."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

import tf_nlm

Step = Callable[[], Any]
HAS_TORCH = importlib.util.find_spec("torch") is not None

# The logits' standard deviation. At 3, a row's entropy is near a trained Treebank model's.
LOGIT_STDDEV = 3.0


@dataclass(frozen=True)
class Workload:
    token_count: int
    width: int
    class_count: int

    def __str__(self) -> str:
        return f"{self.token_count} x {self.width} x {self.class_count}"

    @cached_property
    def arrays(self) -> tuple[Any, Any, Any]:
        """The labels, the hidden states and the output embedding matrix."""
        random = np.random.default_rng(0)
        hidden = random.standard_normal((self.token_count, self.width), np.float32)
        table = random.standard_normal((self.class_count, self.width), np.float32)
        table *= LOGIT_STDDEV / self.width**0.5
        return random.integers(self.class_count, size=self.token_count), hidden, table

    def get_inputs(self, on_logits: bool) -> tuple[Any, ...]:
        labels, hidden, table = self.arrays
        return (labels, hidden @ table.T) if on_logits else self.arrays


def create_gradient_step(
    loss: Callable[..., Any], inputs: tuple[Any, ...], xla: bool = False
) -> Step:
    def compute_gradients(labels: Any, *values: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = loss(labels, *values)
        return result, tape.gradient(result, values)

    return create_graph_step(compute_gradients, inputs, xla)


def create_graph_step(
    function: Callable[..., Any], inputs: tuple[Any, ...], xla: bool = False
) -> Step:
    tensors = [tf.constant(value) for value in inputs]
    compiled = tf.function(function, jit_compile=xla, autograph=False)
    # Reading a result waits for XLA, which may return before it has finished.
    return lambda: tf.nest.flatten(compiled(*tensors))[0].numpy()


def compute_builtin_loss(labels: Any, rows: Any, table: Any = None) -> Any:
    logits = rows if table is None else tf.matmul(rows, table, transpose_b=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def compute_fused_loss(labels: Any, rows: Any, table: Any = None) -> Any:
    if table is None:
        return tf.reduce_mean(tf_nlm.ops.softmax_cross_entropy(labels, rows))
    return tf_nlm.ops.linear_cross_entropy(labels, rows, table)


def compute_sampled_loss(labels: Any, hidden: Any, table: Any) -> Any:
    return tf_nlm.ops.linear_cross_entropy(labels, hidden, table, gradient="sampled")


def create_tensorflow_baselines(inputs: tuple[Any, ...]) -> dict[str, Step]:
    return {
        "TensorFlow": create_gradient_step(compute_builtin_loss, inputs),
        "XLA": create_gradient_step(compute_builtin_loss, inputs, xla=True),
    }


def create_torch_baselines(inputs: tuple[Any, ...]) -> dict[str, Step]:
    if not HAS_TORCH:
        return {}
    import torch
    from torch.nn import functional

    labels, *values = map(torch.from_numpy, inputs)
    values = [value.requires_grad_() for value in values]

    def compute_plain_loss(rows: Any, table: Any = None) -> Any:
        return functional.cross_entropy(rows if table is None else rows @ table.T, labels)

    def compute_chunked_loss(rows: Any, table: Any) -> Any:
        options = torch.nn.LinearCrossEntropyOptions()
        return functional.linear_cross_entropy(rows, table, labels, options=options)

    def create_step(loss: Callable[..., Any]) -> Step:
        return lambda: torch.autograd.grad(loss(*values), values)

    torch.compiler.reset()
    baselines = {
        "PyTorch": create_step(compute_plain_loss),
        "torch.compile": create_step(torch.compile(compute_plain_loss, dynamic=False)),
    }
    if len(values) == 2:
        baselines["PyTorch chunked"] = create_step(compute_chunked_loss)
    return baselines


def create_matmul_baselines(workload: Workload) -> list[dict[str, Step]]:
    """Returns steps for the three matrix products of the exact gradient, in each library."""
    _, hidden, table = workload.arrays
    logits = hidden @ table.T
    operands = [
        (hidden, table, False, True),
        (logits, table, False, False),
        (logits, hidden, True, False),
    ]
    return [_create_matmul_steps(*product) for product in operands]


def _create_matmul_steps(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> dict[str, Step]:
    left, right = tf.constant(a), tf.constant(b)
    steps: dict[str, Step] = {
        "TensorFlow": lambda: tf.matmul(left, right, transpose_a, transpose_b)
    }
    a = a.T if transpose_a else a
    b = b.T if transpose_b else b
    # The output is preallocated, so that only the arithmetic is timed.
    output = np.zeros((a.shape[0], b.shape[1]), np.float32)
    if HAS_TORCH:
        import torch

        steps["PyTorch"] = lambda: torch.mm(
            *map(torch.from_numpy, (a, b)), out=torch.from_numpy(output)
        )
    return steps | {"NumPy": lambda: np.matmul(a, b, out=output)}
