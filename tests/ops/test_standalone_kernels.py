"""The kernels outside TensorFlow: under sanitizers, on Arm, and with CUDA emulated."""

import functools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import (
    ROOT,
    assert_close,
    compute_reference_linear_losses,
    compute_reference_losses,
    compute_with_gradients,
    create_loss_inputs,
    create_word2vec_examples,
    run_command,
    run_python,
    run_reference_attention,
    run_reference_lstm,
)
from tf_nlm.ops import runtime
from tf_nlm.ops.word_vectors import create_glove_step, create_word2vec_step

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01}
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CUDA_HEADERS = Path(tf.sysconfig.get_include()) / "third_party/gpus/cuda/include"

needs_nvcc = pytest.mark.skipif(
    not shutil.which("nvcc") and not os.environ.get("CI"), reason="needs the CUDA toolkit"
)


def compile_cpp(output, *arguments, compiler="c++"):
    run_command(
        compiler, "-std=c++17", "-O1", "-pthread", "-I.", *arguments, "-o", output, cwd=ROOT
    )
    return output


def build_for_cpu(directory, *flags, compiler="c++"):
    """Builds a single micro-kernel table, so that `flags` select the instruction set."""
    names = [
        "-DTF_NLM_MICROKERNEL_TABLE=kBaseline",
        '-DTF_NLM_ISA_NAME=""',
        "-DkAvx2=kBaseline",
        "-DkAvx512=kBaseline",
    ]
    sources = [*(ROOT / "custom_ops/cpu").glob("*.cc"), "tests/native/run_kernels.cc"]
    return compile_cpp(directory / "run_kernels", *flags, *names, *sources, compiler=compiler)


@functools.cache
def get_emulation_flags():
    dry_run_output = run_command("nvcc", "--dryrun", "-c", "any.cu").stderr
    include_flags = [
        f"-idirafter{directory}" for directory in re.findall(r'"-I([^"]+)"', dry_run_output)
    ]
    return ["-isystem", CUDA_HEADERS, *include_flags, "custom_ops/cuda/blas.cc"]


def run_kernels(
    command, directory, shape, dtype="float32", thread_count=3, sampled=False, weight_scale=1.0
):
    """Runs the standalone program. Returns `(actual, expected)` for each cross-entropy output."""
    labels, hidden, table, bias, weights = create_loss_inputs(*shape, spread=1)
    weights *= weight_scale
    logits, hidden, table = (tf.cast(x, dtype).numpy() for x in (hidden @ table.T, hidden, table))
    hidden_with_nans = np.where((labels == -100)[:, None], np.nan, hidden).astype(hidden.dtype)
    inputs = {
        "labels": labels,
        "logits": logits,
        "hidden": hidden_with_nans,
        "table": table,
        "bias": bias,
        "weights": weights,
    }
    (directory / "draws").unlink(missing_ok=True)
    if sampled:
        inputs["draws"] = np.random.default_rng(0).random(len(labels), np.float32)
    for name, values in inputs.items():
        (directory / name).write_bytes(values.tobytes())
    run_command(
        *command, directory, *shape, list(TOLERANCES).index(dtype), *OPTIONS.values(), thread_count
    )

    reference = functools.partial(compute_with_gradients, upstream=weights, dtype="float64")
    expected = reference(functools.partial(compute_reference_losses, labels, **OPTIONS), logits)
    expected += reference(
        functools.partial(compute_reference_linear_losses, labels, **OPTIONS), hidden, table, bias
    )
    names = [
        "softmax_losses",
        "logits_gradient",
        "linear_losses",
        "hidden_gradient",
        "table_gradient",
        "bias_gradient",
    ]
    results = {}
    for name, expected_values in zip(names, expected, strict=True):
        values = np.fromfile(
            directory / name, logits.dtype if name == "logits_gradient" else "float32"
        )
        results[name] = values.astype("float64").reshape(expected_values.shape), expected_values
    return results


def assert_results_close(results, tolerance):
    assert_close(*zip(*results.values(), strict=True), tolerance)


def check_lstm(command, directory, batch_size, sequence_length, width, thread_count):
    normal = np.random.default_rng(0).normal
    inputs = {
        "projected": normal(size=(batch_size, sequence_length, 4 * width)),
        "kernel": normal(size=(width, 4 * width)) / width**0.5,
        "initial_hidden_state": normal(size=(batch_size, width)),
        "initial_cell_state": normal(size=(batch_size, width)),
    }
    mask = normal(size=(batch_size, sequence_length)) < 1
    upstream = normal(size=(batch_size, sequence_length + 2, width))
    slices = {
        "outputs": np.s_[:, :-2],
        "final_hidden_state": np.s_[:, -2],
        "final_cell_state": np.s_[:, -1],
    }
    grad_outputs = {f"grad_{k}": upstream[index] for k, index in slices.items()}
    for name, values in (inputs | grad_outputs).items():
        values.astype("float32").tofile(directory / name)
    mask.tofile(directory / "mask")
    run_kernels(command, directory, (batch_size, width, 2), thread_count=thread_count)
    (directory / "mask").unlink()

    reference = functools.partial(run_reference_lstm, mask)
    result, *gradients = compute_with_gradients(reference, *inputs.values(), upstream=upstream)
    expected = {name: result[index] for name, index in slices.items()}
    expected |= {f"grad_{k}": x for k, x in zip(inputs, gradients, strict=True) if k != "kernel"}
    actual = [
        np.fromfile(directory / name, "float32").reshape(x.shape) for name, x in expected.items()
    ]
    assert_close(actual, expected.values())


def check_dense(directory, m, k, n):
    """Checks the files of the last `run_kernels` call, whose ignored rows are NaN."""

    def read_array(name, *shape):
        return np.fromfile(directory / name, "float32").reshape(shape).astype("float64")

    x, bias, logits = read_array("hidden", m, k), read_array("bias", n), read_array("logits", m, n)
    centered = logits - logits.mean(1, keepdims=True)
    expected = {"normalized": centered / np.sqrt(centered.var(1, keepdims=True) + 1) * bias + bias}
    for name, kernel in (
        ("", read_array("table", k, n)),
        ("transposed_", read_array("table", n, k).T),
    ):
        expected[f"{name}sums"] = x @ kernel + bias
        expected[f"{name}activated"] = tf.nn.gelu(x @ kernel + bias)
    for name, values in expected.items():
        np.testing.assert_allclose(read_array(name, m, n), values, 0, 1e-5, err_msg=name)


def check_attention(command, directory, sequence_length, width):
    x = np.random.default_rng(0).normal(size=(1, sequence_length, 2 * width)).astype("float32")
    x.tofile(directory / "attention")
    run_kernels(command, directory, (sequence_length, width, 2))
    (directory / "attention").unlink()
    bias = np.fromfile(directory / "weights", "float32")[None]
    heads = x.reshape(1, 2, sequence_length, width)
    reference = functools.partial(run_reference_attention, bias=bias, is_causal=True)
    expected = compute_with_gradients(reference, x, heads, heads, upstream=x, dtype="float64")
    names = ["attended", "grad_queries", "grad_keys", "grad_values"]
    assert_close(
        [np.fromfile(directory / x, "float32") for x in names], map(np.ravel, expected), 1e-5
    )


def check_word_vectors(command, directory, width):
    """Compares with the TensorFlow build, which test_vector_kernels.py checks."""
    generator = np.random.default_rng(0)
    examples = create_word2vec_examples(300, 11, window=64, target_count=128)
    tables = {
        "inputs": generator.normal(0, 0.1, (11, width)),
        "output_embeddings": generator.normal(0, 0.1, (11, width)),
        "scalars": generator.uniform(1, 2, (11, 2)),
    }
    tables = {name: tf.Variable(x.astype("float32")) for name, x in tables.items()}
    examples["rates"] /= 1000
    glove_inputs = {
        "cells": generator.integers([0, 5], [5, 11], (300, 2), "int32"),
        "targets": generator.normal(size=300).astype("float32"),
    }
    for name, values in (examples | tables | glove_inputs).items():
        tf.convert_to_tensor(values).numpy().tofile(directory / name)
    run_kernels(command, directory, (1, width, 2))
    (directory / "words").unlink()
    for is_cbow in (False, True):
        create_word2vec_step(tables["inputs"], tables["output_embeddings"], is_cbow, 1)(
            *examples.values()
        )
    train_glove = create_glove_step(tables["inputs"], tables["scalars"], 0.1, 1)
    tables["glove_losses"] = train_glove(*glove_inputs.values(), examples["rates"])
    actual = [np.fromfile(directory / name, "float32") for name in tables]
    assert_close(actual, map(np.ravel, tables.values()), 1e-5)


def check_cpu(command, directory):
    check_word_vectors(command, directory, 48)
    check_attention(command, directory, 71, 37)
    for sizes in [(1, 1, 1, 1), (7, 9, 133, 3), (53, 4, 37, 2)]:
        check_lstm(command, directory, *sizes)
    for shape, thread_count in [
        ((1, 1, 2), 1),
        ((0, 3, 5), 2),
        ((37, 17, 2503), 3),
        ((700, 33, 601), 2),
        ((5, 3, 7), 64),
    ]:
        assert_results_close(
            run_kernels(command, directory, shape, thread_count=thread_count), 1e-5
        )
        check_dense(directory, *shape)
    assert_results_close(run_kernels(command, directory, (333, 17, 2503), sampled=True), 0.15)
    for dtype in ("bfloat16", "float16"):
        results = run_kernels(command, directory, (9, 5, 2503), dtype)
        assert_results_close(
            {name: results[name] for name in ("softmax_losses", "logits_gradient")},
            TOLERANCES[dtype],
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*runtime.get_instruction_sets()[1], "the AVX-512 layout"])
def test_cpu_kernels_pass_address_and_undefined_behavior_sanitizers(tmp_path, name):
    flags = {"baseline": [], "avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma"]}
    check_cpu(
        [build_for_cpu(tmp_path, *SANITIZERS, *flags.get(name, ["-DTF_NLM_LANES=16"]))], tmp_path
    )


@pytest.mark.slow
def test_cpu_kernels_pass_thread_sanitizer(tmp_path):
    check_cpu([build_for_cpu(tmp_path, "-fsanitize=thread")], tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_cpu_kernels_match_reference_on_arm(tmp_path):
    program = build_for_cpu(tmp_path, "-O3", "-static", compiler="aarch64-linux-gnu-g++")
    check_cpu(["qemu-aarch64", program], tmp_path)


@needs_nvcc
def test_library_contains_cuda_kernels_for_sm_80_and_sm_90():
    assert runtime.has_cuda_kernels()
    (binary,) = (path.read_bytes() for path in (ROOT / "tf_nlm/ops").glob("*.so"))
    assert b"-arch sm_80" in binary
    assert b"-arch sm_90" in binary


@pytest.fixture(scope="module")
def emulated_cuda(tmp_path_factory):
    program = tmp_path_factory.mktemp("cuda") / "run_kernels"
    source = ["-DTF_NLM_EMULATE_CUDA", "tests/native/run_kernels.cc"]
    return [compile_cpp(program, *SANITIZERS, *get_emulation_flags(), *source)]


@needs_nvcc
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(0, 3, 5), (3, 1, 2), (10, 5, 4203)])
def test_emulated_cuda_kernels_match_reference(emulated_cuda, tmp_path, shape, dtype):
    assert_results_close(run_kernels(emulated_cuda, tmp_path, shape, dtype), TOLERANCES[dtype])


@needs_nvcc
def test_emulated_cuda_kernels_preserve_small_float16_gradient(emulated_cuda, tmp_path):
    results = run_kernels(emulated_cuda, tmp_path, (5, 4, 300), "float16", weight_scale=1e-9)
    del results["logits_gradient"]  # Returned in float16, so it needs loss scaling.
    assert_results_close(results, TOLERANCES["float16"])


@pytest.mark.slow
@needs_nvcc
def test_cuda_benchmark_check_passes_on_emulated_kernels(tmp_path):
    sources = ["-DTF_NLM_EMULATE_CUDA", "tests/native/run_kernels.cc"]
    library = compile_cpp(
        tmp_path / "kernels.so",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        *get_emulation_flags(),
        *sources,
    )
    code = """
import sys
from benchmarks.cuda_kernels import TOLERANCES, Kernels, compute_max_error
for dtype, tolerance in TOLERANCES.items():
    assert 0 < compute_max_error(Kernels(sys.argv[1]), (7, 65, 1003), dtype, "cpu") < tolerance
"""
    run_python(code, library, cwd=ROOT)
