"""Runs an export in a session, as TF Serving does."""

import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf


def load_signature(export_directory: Path, signature: str) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that maps texts or file paths to a dictionary of outputs."""
    tf.get_logger().setLevel("ERROR")  # Silences the v1 loader's deprecation warning.
    if b"Wordpiece" in (export_directory / "saved_model.pb").read_bytes():
        importlib.import_module("tensorflow_text")  # The server links its ops.
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        meta_graph = tf.compat.v1.saved_model.load(session, ["serve"], str(export_directory))
    signature_def = meta_graph.signature_def[signature]
    outputs = {name: tensor.name for name, tensor in signature_def.outputs.items()}
    (input_info,) = signature_def.inputs.values()
    return lambda rows: session.run(
        outputs,
        {input_info.name: [row.read_bytes() if isinstance(row, Path) else row for row in rows]},
    )
