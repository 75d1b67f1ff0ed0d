"""The selection of an implementation, and the integration of the native ops with TensorFlow."""

import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers.support import (
    assert_builtin_ops,
    assert_close,
    compute_with_gradients,
    create_loss_inputs,
    get_graph_nodes,
    run_command,
    run_python,
)
from tf_nlm.ops import dispatch, library, linear_cross_entropy, runtime, softmax_cross_entropy
from tf_nlm.ops.cross_entropy import portable

SIGNATURE = [tf.TensorSpec([None], "int64"), tf.TensorSpec([None, 7]), tf.TensorSpec([300, 7])]


def compute_combined_loss(labels, hidden, table):
    softmax_losses = softmax_cross_entropy(labels, hidden @ tf.transpose(table), z_loss=0.1)
    return linear_cross_entropy(labels, hidden, table, label_smoothing=0.1) + tf.reduce_mean(
        softmax_losses
    )


def run_step(labels, hidden, table):
    with tf.GradientTape() as tape:
        tape.watch([hidden, table])
        loss = compute_combined_loss(labels, hidden, table)
    return [loss, *tape.gradient(loss, [hidden, table])]


def get_native_op_names(function):
    nodes = get_graph_nodes(function.get_concrete_function().graph.as_graph_def())
    return {node.op for node in nodes if node.op.startswith("TfNlm")}


def test_graph_contains_native_ops_unless_portable_is_requested(monkeypatch):
    assert len(get_native_op_names(tf.function(run_step, input_signature=SIGNATURE))) == 3
    monkeypatch.setenv("TF_NLM_KERNELS", "portable")
    assert not get_native_op_names(tf.function(run_step, input_signature=SIGNATURE))
    monkeypatch.setenv("TF_NLM_KERNELS", "fast")
    with pytest.raises(ValueError, match="TF_NLM_KERNELS must be one of"):
        dispatch.get_fallback_reason()


@pytest.mark.parametrize("signature", [None, SIGNATURE], ids=["static", "dynamic"])
def test_xla_matches_native_results(signature, monkeypatch):
    monkeypatch.setattr(portable, "MAX_CHUNK_LOGITS", 1)
    inputs = [tf.constant(x) for x in create_loss_inputs(301, 7, 300)[:3]]
    compiled = tf.function(run_step, jit_compile=True, input_signature=signature)
    assert_close(compiled(*inputs), run_step(*inputs))


def test_function_nested_in_xla_has_correct_gradients():
    labels, *values = (tf.constant(x) for x in create_loss_inputs(11, 7, 300)[:3])
    outer = tf.function(lambda *x: tf.function(compute_combined_loss)(labels, *x), jit_compile=True)
    assert_close(compute_with_gradients(outer, *values), run_step(labels, *values))


def test_xla_gives_nan_for_out_of_range_label():
    losses = tf.function(softmax_cross_entropy, jit_compile=True)(
        tf.constant([0, 3, -1]), tf.zeros([3, 3])
    )
    assert np.isnan(losses).tolist() == [False, True, True]


def test_portable_loss_does_not_materialize_logits_under_xla():
    token_count, vocabulary_size = 4096, 50_000
    specs = (
        tf.TensorSpec([token_count], "int32"),
        tf.TensorSpec([token_count, 8]),
        tf.TensorSpec([vocabulary_size, 8]),
    )
    function = tf.function(
        lambda y, *x: tf.gradients(linear_cross_entropy(y, *x), x), jit_compile=True
    )
    program = function.experimental_get_compiler_ir(*specs)("optimized_hlo")
    shapes = re.findall(r"f32\[([\d,]+)\]", program)
    max_size = max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)
    assert 128 * vocabulary_size <= max_size <= token_count * vocabulary_size / 10


def test_saved_model_contains_builtin_ops_after_native_run(tmp_path):
    inputs = [tf.constant(x) for x in create_loss_inputs(11, 7, 300)[:3]]
    module = tf.Module()
    module.loss = tf.function(compute_combined_loss, input_signature=SIGNATURE)
    expected = module.loss(*inputs)
    tf.saved_model.save(module, tmp_path)
    assert_builtin_ops(tmp_path)
    assert_close([tf.saved_model.load(tmp_path).loss(*inputs)], [expected])


def test_kernel_skips_unused_gradients():
    labels, hidden, table, _, _ = create_loss_inputs(8, 512, 4000)
    with tf.Graph().as_default() as graph:
        placeholder = tf.compat.v1.placeholder("float32", hidden.shape)
        weights = tf.constant(table)
        loss = linear_cross_entropy(labels, placeholder, weights)
        gradients = tf.gradients(loss, [placeholder, weights])

    def measure_output_bytes(fetches):
        metadata = tf.compat.v1.RunMetadata()
        options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
        with tf.compat.v1.Session(graph=graph) as session:
            session.run(fetches, {placeholder: hidden}, options, metadata)
        nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
        (node,) = (node for node in nodes if "TfNlmLinear" in node.node_name)
        return sum(
            output.tensor_description.allocation_description.requested_bytes
            for output in node.output
        )

    assert (
        measure_output_bytes(loss)
        < hidden.nbytes
        <= measure_output_bytes(gradients[0])
        < table.nbytes
    )
    assert measure_output_bytes(gradients) > table.nbytes


def test_second_derivative_raises_error():
    labels, hidden, table, _, _ = create_loss_inputs(4, 3, 9)
    hidden = tf.constant(hidden)
    for loss in (
        lambda: linear_cross_entropy(labels, hidden, table),
        lambda: softmax_cross_entropy(labels % 3, hidden),
    ):
        with tf.GradientTape() as outer:
            outer.watch(hidden)
            with tf.GradientTape() as inner:
                inner.watch(hidden)
                value = loss()
            total = tf.reduce_sum(inner.gradient(value, hidden) * hidden)
        with pytest.raises(tf.errors.InvalidArgumentError, match="no second derivative"):
            outer.gradient(total, hidden)


def test_shape_functions_infer_and_validate_shapes():
    ops = library.load().ops
    with tf.Graph().as_default():
        labels, logits = tf.zeros([5], "int64"), tf.compat.v1.placeholder("float32", [None, 9])
        assert ops.tf_nlm_softmax_cross_entropy(labels, logits, False).losses.shape == [5]
        other_inputs = tf.zeros([4]), tf.zeros([5]), tf.zeros([0])
        outputs = ops.tf_nlm_linear_cross_entropy(
            labels, logits, tf.zeros([4, 9]), *other_inputs, with_gradients=True
        )
        assert [output.shape for output in outputs] == [[5], [5, 9], [4, 9], [4]]
        with pytest.raises(ValueError, match="Dimensions must be equal"):
            ops.tf_nlm_linear_cross_entropy(
                labels, logits, tf.zeros([4, 8]), *other_inputs, with_gradients=True
            )


@pytest.mark.parametrize("invalid_input", ["labels", "hidden", "table", "bias", "weights", "draws"])
@pytest.mark.parametrize("shape", [(), (7,), (7, 7), (7, 0)])
def test_kernel_validates_shapes_at_run_time(invalid_input, shape):
    shapes = {
        "labels": [2],
        "hidden": [2, 3],
        "table": [5, 3],
        "bias": [5],
        "weights": [2],
        "draws": [2],
    }
    inputs = {
        name: tf.zeros(size, "int64" if name == "labels" else "float32")
        for name, size in {**shapes, invalid_input: shape}.items()
    }
    with pytest.raises(tf.errors.InvalidArgumentError, match="must"):
        library.load().ops.tf_nlm_linear_cross_entropy(**inputs, with_gradients=True)


@pytest.mark.parametrize("name", runtime.get_instruction_sets()[1])
def test_doctor_passes_on_each_supported_instruction_set(name):
    output = run_command(sys.executable, "-m", "tf_nlm", "doctor", env={"TF_NLM_ISA": name})
    assert "cross-entropy: native" in output.stdout
    assert f"CPU kernels: {name}" in output.stdout
    assert output.stdout.count("against portable: ok") == 3
    assert output.stderr == ""


def test_doctor_fails_on_unsupported_instruction_set():
    output = run_command(
        sys.executable, "-m", "tf_nlm", "doctor", env={"TF_NLM_ISA": "mmx"}, check=False
    )
    assert output.returncode == 2
    assert "choose from" in output.stderr


def test_open_library_reports_missing_mismatched_or_corrupt_build(tmp_path):
    assert "were not built" in library.open_library(tmp_path).load_error
    (tmp_path / "_kernels_tf_2_19.so").write_bytes(b"never loaded")
    assert (
        f"TensorFlow 2.19; this is TensorFlow {tf.__version__}"
        in library.open_library(tmp_path).load_error
    )
    (tmp_path / "_kernels_tf_2_22.so").write_bytes(b"not a library")
    assert "do not load" in library.open_library(tmp_path).load_error


def test_missing_library_warns_once_and_uses_portable_ops(tmp_path):
    code = """
import pathlib, sys, warnings
from tf_nlm.ops import library
from tf_nlm.ops import softmax_cross_entropy
library.LIBRARY_DIRECTORY = pathlib.Path(sys.argv[1])
warnings.simplefilter("always")
for _ in range(2):
    print(round(float(softmax_cross_entropy([0], [[0.0, 0.0]])[0]), 3))
"""
    output = run_python(code, tmp_path)
    assert output.stdout.split() == ["0.693"] * 2
    assert output.stderr.count("pip install --force-reinstall") == 1


def test_gpu_uses_portable_ops_unless_cuda_is_requested(monkeypatch):
    monkeypatch.setattr(runtime, "_has_gpu", lambda: True)
    monkeypatch.setattr(runtime, "has_cuda_kernels", lambda: True)
    assert "TF_NLM_KERNELS=cuda" in dispatch.get_fallback_reason()
    monkeypatch.setenv("TF_NLM_KERNELS", "cuda")
    assert dispatch.get_fallback_reason() is None
    monkeypatch.setattr(runtime, "has_cuda_kernels", lambda: False)
    assert "without nvcc" in dispatch.get_fallback_reason()
