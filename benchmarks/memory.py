"""Peak memory of a forward and backward step, excluding its inputs, measured in a new process."""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.contenders import (
    Workload,
    compute_builtin_loss,
    compute_fused_loss,
    compute_sampled_loss,
    create_gradient_step,
)

IMPLEMENTATIONS: dict[str, tuple[Callable[..., Any], bool]] = {
    "TensorFlow": (compute_builtin_loss, False),
    "XLA": (compute_builtin_loss, True),
    "ours": (compute_fused_loss, False),
    "ours sampled": (compute_sampled_loss, False),
    "our portable under XLA": (compute_fused_loss, True),
}


def measure_peak_megabytes(name: str, workload: Workload) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_in_process, (name, workload))


def _measure_in_process(name: str, workload: Workload) -> float:
    loss, xla = IMPLEMENTATIONS[name]
    create_gradient_step(loss, Workload(8, 8, 8).arrays, xla)()  # Loads the libraries.
    step = create_gradient_step(loss, workload.arrays, xla)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_megabytes = _read_status_megabytes("VmRSS")
    step()
    return _read_status_megabytes("VmHWM") - initial_megabytes


def _read_status_megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6
