"""Checks the CUDA kernels against float64 and times them: `python -m benchmarks.cuda_kernels`.

Needs a GPU, nvcc and PyTorch, and neither TensorFlow nor tf_nlm.
"""

import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from benchmarks.cuda_binding import IGNORE_INDEX, Kernels, build_library
from benchmarks.measure import print_table

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}
LOSS_SCALE = 1024  # Without loss scaling, most of a mean's gradient underflows in float16.
CHECKED_SHAPES = [(1, 1, 2), (37, 65, 1003), (3001, 200, 50_257)]
TIMED_SHAPES = [
    (2240, 400, 10_000),
    (16_384, 256, 10_000),
    (16_384, 256, 32_000),
    (8192, 256, 128_256),
    (16_384, 768, 50_257),
    (16_384, 4096, 128_256),
]


def create_inputs(shape: tuple[int, int, int], dtype: Any, device: str) -> tuple[Any, ...]:
    token_count, hidden_size, vocab_size = shape
    torch.manual_seed(0)
    hidden = torch.randn(token_count, hidden_size, device=device).to(dtype)
    embeddings = (torch.randn(vocab_size, hidden_size, device=device) / hidden_size**0.5).to(dtype)
    bias = torch.randn(vocab_size, device=device)
    weights = torch.rand(token_count, device=device) / token_count
    labels = torch.randint(vocab_size, (token_count,), device=device)
    return labels, hidden, embeddings, bias, weights


def compute_max_error(
    kernels: Kernels, shape: tuple[int, int, int], dtype: Any, device: str
) -> float:
    """Relative to PyTorch in float64, over the losses and gradients of both ops."""
    labels, hidden, embeddings, bias, weights = create_inputs(shape, dtype, device)
    labels[1::5] = IGNORE_INDEX
    weights *= LOSS_SCALE
    options = {"label_smoothing": 0.1, "z_loss": 1e-3}

    def reference(logits: Any, *inputs: Any) -> list[Any]:
        losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
        losses = losses + 1e-3 * logits.logsumexp(1) ** 2 * (labels != IGNORE_INDEX)
        return [losses, *torch.autograd.grad(losses @ weights.double(), inputs)]

    logits = hidden @ embeddings.T
    logits64, hidden64, embeddings64, bias64 = (
        x.double().requires_grad_() for x in (logits, hidden, embeddings, bias)
    )
    expected = reference(logits64, logits64)
    expected += reference(hidden64 @ embeddings64.T + bias64, hidden64, embeddings64, bias64)
    results = [
        *kernels.softmax_cross_entropy(labels, logits, weights, logits, **options),
        *kernels.linear_cross_entropy(labels, hidden, embeddings, bias, weights, **options),
    ]
    errors = [(a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]
    return float(torch.stack(errors).max().detach())


def compute_last_row_error(kernels: Kernels) -> float:
    """Past 2^31 logits, where 32-bit offsets would wrap."""
    token_count, vocab_size = 43_000, 50_257
    logits = torch.randn(token_count, vocab_size, device="cuda", dtype=torch.bfloat16)
    labels = torch.zeros(token_count, device="cuda", dtype=torch.int64)
    expected = logits[-1].double().softmax(0)
    expected[0] -= 1
    _, gradient = kernels.softmax_cross_entropy(
        labels, logits, torch.ones(token_count, device="cuda"), logits
    )
    return float((gradient[-1] - expected).norm() / expected.norm())


def measure_step(step: Callable[[], Any], repeats: int = 8) -> tuple[float, float]:
    """Milliseconds, and peak megabytes beyond what the step returns."""
    step()
    torch.cuda.reset_peak_memory_stats()
    outputs = step()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del outputs
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats, extra / 1e6


def benchmark_shape(kernels: Kernels, shape: tuple[int, int, int], dtype: Any) -> dict[str, object]:
    labels, hidden, embeddings, bias, weights = create_inputs(shape, dtype, "cuda")
    mean = torch.full_like(weights, 1 / len(labels))
    logits = hidden @ embeddings.T
    values = [x.requires_grad_() for x in (logits, hidden, embeddings, bias)]

    def compute_softmax_loss(logits: Any) -> Any:
        return functional.cross_entropy(logits.float(), labels)

    def linear(hidden: Any, embeddings: Any, bias: Any) -> Any:
        return compute_softmax_loss(functional.linear(hidden, embeddings, bias.to(dtype)))

    def measure_compiled(loss: Callable[..., Any], inputs: list[Any]) -> tuple[float, float]:
        torch.compiler.reset()
        compiled_loss = torch.compile(loss, dynamic=False)
        return measure_step(lambda: torch.autograd.grad(compiled_loss(*inputs), inputs))

    out = torch.empty_like(logits)
    copy_time, _ = measure_step(lambda: out.copy_(logits.detach()))
    mean_time, _ = measure_step(lambda: kernels.softmax_cross_entropy(labels, logits, mean, out))
    nonuniform_time, _ = measure_step(
        lambda: kernels.softmax_cross_entropy(labels, logits, weights, out)
    )
    kernel_time, kernel_memory = measure_step(
        lambda: kernels.linear_cross_entropy(labels, hidden, embeddings, bias, mean)
    )
    baseline_time, baseline_memory = measure_compiled(linear, values[1:])
    compiled_softmax_time, _ = measure_compiled(compute_softmax_loss, values[:1])
    return {
        "shape": " x ".join(map(str, shape)),
        "dtype": str(dtype).removeprefix("torch."),
        "on logits: of copy speed": f"{copy_time / mean_time:.0%}",
        "with nonuniform weights": f"{copy_time / nonuniform_time:.0%}",
        "over torch.compile": f"{compiled_softmax_time / mean_time:.2f}x",
        "with projection: ms": f"{kernel_time:.2f}",
        "torch.compile ms": f"{baseline_time:.2f}",
        "MB": round(kernel_memory),
        "torch.compile MB": round(baseline_memory),
    }


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("PyTorch found no GPU")
    with tempfile.TemporaryDirectory() as directory:
        kernels = Kernels(build_library(Path(directory)))
    errors = {
        f"{shape} {dtype}": (compute_max_error(kernels, shape, dtype, "cuda"), TOLERANCES[dtype])
        for shape, dtype in itertools.product(CHECKED_SHAPES, TOLERANCES)
    }
    errors["past 2^31 logits"] = (compute_last_row_error(kernels), TOLERANCES[torch.bfloat16])
    print_table(
        f"Relative error against float64 on {torch.cuda.get_device_name()}",
        (
            {"case": case, "error": f"{e:.1e}", "limit": f"{limit:.0e}"}
            for case, (e, limit) in errors.items()
        ),
    )
    if not all(error < limit for error, limit in errors.values()):
        sys.exit("a kernel exceeded its error tolerance; timing was skipped")
    torch.backends.cuda.matmul.allow_tf32 = True  # As TensorFlow does by default.
    cases = itertools.product(TIMED_SHAPES, (torch.float32, torch.bfloat16))
    print_table("Forward and backward", (benchmark_shape(kernels, *case) for case in cases))


if __name__ == "__main__":
    main()
