"""The fused cross-entropy against baselines, in float32: `python -m benchmarks.cross_entropy`.

The PyTorch baselines run if it is installed. A ratio above 1 means that tf_nlm is faster.
"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tf_nlm
from benchmarks import contenders, memory
from benchmarks.contenders import (
    Workload,
    compute_fused_loss,
    compute_sampled_loss,
    create_gradient_step,
    create_graph_step,
)
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables

REFERENCE_SHAPES = [
    (700, 200, 10_000),
    (2240, 400, 10_000),
    (2048, 128, 50_257),
    (1024, 768, 50_257),
]
SWEEP_SHAPES = [
    (32, 64, 1_000),
    (33, 1024, 1_001),
    (32, 256, 250_000),
    (47, 1000, 32_003),
    (129, 65, 5_003),
    (255, 513, 20_011),
    (257, 1024, 100_003),
    (1001, 97, 250_000),
    (1500, 300, 1_000),
    (4099, 191, 12_345),
    (16_384, 64, 8_000),
    (16_384, 1024, 1_000),
]


def measure_speed(on_logits: bool) -> Rows:
    for shape in REFERENCE_SHAPES:
        workload = Workload(*shape)
        inputs = workload.get_inputs(on_logits)
        baselines = contenders.create_tensorflow_baselines(inputs)
        baselines |= contenders.create_torch_baselines(inputs)
        fused = {"ours": create_gradient_step(compute_fused_loss, inputs)}
        if not on_logits:
            fused["sampled"] = create_gradient_step(compute_sampled_loss, inputs)
        times = measure_milliseconds(baselines | fused)
        best_baseline = min(times[name] for name in baselines)
        best_tensorflow = min(times["TensorFlow"], times["XLA"])
        yield {
            "shape": workload,
            **times,
            "ours over best TensorFlow": f"{best_tensorflow / times['ours']:.2f}x",
            **{f"{name} over best peer": f"{best_baseline / times[name]:.2f}x" for name in fused},
        }


def measure_matmul_overhead() -> Rows:
    for shape in REFERENCE_SHAPES:
        workload = Workload(*shape)
        products = contenders.create_matmul_baselines(workload)
        compute_summed_loss = functools.partial(tf_nlm.ops.linear_cross_entropy, reduction="sum")
        steps = {
            f"{i} {name}": step
            for i, matmul_steps in enumerate(products)
            for name, step in matmul_steps.items()
        }
        times = measure_milliseconds(
            steps
            | {"loss only": create_graph_step(compute_fused_loss, workload.arrays)}
            | {"mean": create_gradient_step(compute_fused_loss, workload.arrays)}
            | {"sum": create_gradient_step(compute_summed_loss, workload.arrays)},
            rounds=3,
        )
        min_times = [
            min(times[f"{i} {name}"] for name in matmul_steps)
            for i, matmul_steps in enumerate(products)
        ]
        yield {
            "shape": workload,
            "one product": min_times[0],
            "loss only": f"{times['loss only'] / min_times[0] - 1:+.0%}",
            "three products": sum(min_times),
            **{name: f"{times[name] / sum(min_times) - 1:+.0%}" for name in ("mean", "sum")},
        }


def measure_memory() -> Rows:
    for token_count in (819, 8192):
        workload = Workload(token_count, 256, 50_257)
        peaks = {
            name: memory.measure_peak_megabytes(name, workload) for name in memory.IMPLEMENTATIONS
        }
        best_tensorflow = min(peaks["TensorFlow"], peaks["XLA"])
        yield {
            "shape": workload,
            "the gradients": 4 * (token_count + workload.class_count) * workload.width / 1e6,
            **peaks,
            "best TensorFlow over ours": f"{best_tensorflow / peaks['ours']:.1f}x",
        }


def measure_accuracy() -> Rows:
    def compute_loss_and_gradients(loss: Any, inputs: tuple[Any, ...], dtype: str) -> list[Any]:
        values = [tf.constant(value.astype(dtype)) for value in inputs[1:]]
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = loss(inputs[0], *values)
        return [x.numpy() for x in (result, *tape.gradient(result, values))]

    for shape in REFERENCE_SHAPES:
        workload = Workload(*shape)
        row: dict[str, object] = {"shape": workload}
        for on_logits, names in ((True, [None, "logits"]), (False, ["loss", "hidden", "table"])):
            inputs = workload.get_inputs(on_logits)
            reference = compute_loss_and_gradients(
                contenders.compute_builtin_loss, inputs, "float64"
            )
            float32_results = [
                compute_loss_and_gradients(loss, inputs, "float32")
                for loss in (compute_fused_loss, contenders.compute_builtin_loss)
            ]
            for name, expected, *actuals in zip(names, reference, *float32_results, strict=True):
                errors = (np.linalg.norm(x - expected) / np.linalg.norm(expected) for x in actuals)
                if name:
                    row[name] = " / ".join(f"{error:.0e}" for error in errors)
        yield row


def measure_sweep() -> Rows:
    ratios: dict[str, list[float]] = {"on logits": [], "exact": [], "sampled": []}
    losses: dict[bool, dict[str, Callable[..., Any]]] = {
        True: {"on logits": compute_fused_loss},
        False: {"exact": compute_fused_loss, "sampled": compute_sampled_loss},
    }
    for shape in SWEEP_SHAPES:
        workload = Workload(*shape)
        for on_logits, fused in losses.items():
            inputs = workload.get_inputs(on_logits)
            steps = {name: create_gradient_step(loss, inputs) for name, loss in fused.items()}
            times = measure_milliseconds(
                contenders.create_tensorflow_baselines(inputs) | steps, rounds=3
            )
            for name in fused:
                ratios[name].append(min(times["TensorFlow"], times["XLA"]) / times[name])
        yield {"shape": workload, **{name: f"{values[-1]:.2f}x" for name, values in ratios.items()}}
    means = {name: f"{statistics.geometric_mean(values):.2f}x" for name, values in ratios.items()}
    yield {"shape": "geometric mean", **means}


TABLES: dict[str, tuple[str, Callable[[], Rows]]] = {
    "logits": ("On logits, forward and backward, in ms", lambda: measure_speed(on_logits=True)),
    "linear": (
        "With the projection, forward and backward, in ms",
        lambda: measure_speed(on_logits=False),
    ),
    "floor": ("The fastest matrix products in ms, and our overhead", measure_matmul_overhead),
    "memory": ("Peak memory beyond the inputs, in MB", measure_memory),
    "accuracy": ("Relative error against float64: ours / built-in float32", measure_accuracy),
    "sweep": ("Speed over the best of TensorFlow and XLA", measure_sweep),
}


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")  # Retracing for each shape is intended.
    print_selected_tables(__doc__, **TABLES)
