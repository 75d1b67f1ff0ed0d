"""The fallback from the CUDA kernels, on a simulated GPU whose logical device is the CPU."""

import types
import warnings

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import get_graph_nodes
from tf_nlm.ops import cuda_support, library, runtime, softmax_cross_entropy

# The message of gpu_ops.cc for cudaErrorInsufficientDriver.
OLD_DRIVER_MESSAGE = "CUDA kernel: CUDA driver version is insufficient for CUDA runtime version"
UNSUPPORTED_CASES = [
    ([(7, 5)], False, "compute capability 8.0 or higher, and GPU:0 has 7.5"),
    ([(9, 0), (7, 0)], False, "GPU:1 has 7.0"),
    ([(9, 0)], True, "driver version is insufficient"),
]


@pytest.fixture
def simulate_gpus(monkeypatch):
    def simulate(capabilities, has_old_driver):
        def raise_launch_error(*args, **kwargs):
            if not tf.executing_eagerly():
                pytest.fail("the op was added to a graph")
            raise tf.errors.InternalError(None, None, OLD_DRIVER_MESSAGE)

        gpus = [tf.config.PhysicalDevice(f"GPU:{i}", "GPU") for i in range(len(capabilities))]
        details = {gpu: {"compute_capability": capabilities[i]} for i, gpu in enumerate(gpus)}
        cpus = tf.config.list_logical_devices("CPU")
        monkeypatch.setenv("TF_NLM_KERNELS", "cuda")
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda device_type: gpus)
        monkeypatch.setattr(tf.config, "list_logical_devices", lambda device_type=None: cpus)
        monkeypatch.setattr(tf.config.experimental, "get_device_details", details.get)
        monkeypatch.setattr(runtime, "has_cuda_kernels", lambda: True)
        if has_old_driver:
            ops = types.SimpleNamespace(**vars(library.load().ops))
            ops.tf_nlm_softmax_cross_entropy = raise_launch_error
            monkeypatch.setattr(library, "load", lambda: library.Library(ops))

    cuda_support.get_fallback_reason.cache_clear()
    yield simulate
    cuda_support.get_fallback_reason.cache_clear()


def run_loss():
    """Returns whether a traced loss holds a native op, and the warnings of it and an eager call."""
    inputs = tf.constant([0]), tf.zeros([1, 2])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = tf.function(softmax_cross_entropy).get_concrete_function(*inputs)
        losses = [traced(*inputs), softmax_cross_entropy(*inputs)]
    np.testing.assert_allclose(losses, np.log(2), rtol=1e-6)
    is_native = any(
        node.op.startswith("TfNlm") for node in get_graph_nodes(traced.graph.as_graph_def())
    )
    return is_native, [str(x.message) for x in caught if x.category is RuntimeWarning]


@pytest.mark.parametrize(("capabilities", "has_old_driver", "expected"), UNSUPPORTED_CASES)
def test_unsupported_gpu_runs_portable_ops_with_one_warning(
    simulate_gpus, capabilities, has_old_driver, expected
):
    simulate_gpus(capabilities, has_old_driver)
    is_native, (message,) = run_loss()
    assert not is_native
    assert expected in message


def test_supported_gpu_runs_native_ops_without_warning(simulate_gpus):
    simulate_gpus([(8, 0), (12, 0)], has_old_driver=False)
    assert run_loss() == (True, [])


def test_unsupported_gpu_gives_no_warning_unless_cuda_is_requested(simulate_gpus, monkeypatch):
    simulate_gpus([(7, 5)], has_old_driver=True)
    monkeypatch.delenv("TF_NLM_KERNELS")
    assert run_loss() == (False, [])


def test_doctor_reports_unsupported_gpu_and_checks_cpu_only(simulate_gpus, cli, monkeypatch):
    simulate_gpus([(7, 5)], has_old_driver=False)
    monkeypatch.delenv("TF_NLM_KERNELS")
    output = cli("doctor").out
    assert "CUDA kernels: built, but unusable, because the CUDA kernels need compute" in output
    assert "CPU float32" in output
    assert "GPU float32" not in output
