"""Runs exports in a C program that links neither Python nor tf_nlm."""

import os
import subprocess
from pathlib import Path

import tensorflow as tf

from tests.helpers.support import ROOT, read_export, run_command

TENSORFLOW_DIRECTORY = Path(tf.sysconfig.get_lib())
WORD_PIECE_OPS = (
    TENSORFLOW_DIRECTORY.with_name("tensorflow_text") / "python/ops/_wordpiece_tokenizer.so"
)
LEGACY_DIRECTORY = ROOT / ".venv/libtensorflow"
"""Where `make test-full` puts libtensorflow 2.19."""


def needs_text_ops(directory):
    return b"Wordpiece" in (Path(directory) / "saved_model.pb").read_bytes()


class Runtime:
    def __init__(self, directory, is_older=False):
        self.program = directory / "run_signature"
        self.text_ops = "" if is_older else WORD_PIECE_OPS
        name = "libtensorflow" if is_older else "libtensorflow_cc"
        library_directory = LEGACY_DIRECTORY / "lib" if is_older else TENSORFLOW_DIRECTORY
        include_directory = LEGACY_DIRECTORY / "include" if is_older else tf.sysconfig.get_include()
        source = ROOT / "tests/native/run_signature.c"
        flags = [f"-L{library_directory}", f"-l:{name}.so.2", "-l:libtensorflow_framework.so.2"]
        flags += ["-pthread", f"-Wl,-rpath,{library_directory}"]
        run_command("cc", f"-I{include_directory}", source, *flags, "-o", self.program)
        ldd_output = run_command("ldd", self.program).stdout
        assert f"{library_directory}/{name}.so.2" in ldd_output
        names = [Path(line.split()[0]).name for line in ldd_output.splitlines()]
        assert not [name for name in names if "python" in name or "kernels_tf" in name]

    def __call__(self, directory, name, texts):
        """Returns each output's flattened values as strings. A `Path` passes its file's bytes."""
        return self.runs(directory, name, texts, threads=0)[0]

    def runs(self, directory, name, texts, threads):
        """Returns the outputs of the batch, then per thread those of the batch and of each text."""
        signature = read_export(directory).signature_def[name]
        outputs = dict(signature.outputs)
        tensor_names = [
            ",".join(x.name for x in tensors.values()) for tensors in (signature.inputs, outputs)
        ]
        texts = [f"file:{text}" if isinstance(text, Path) else text for text in texts]
        library = self.text_ops if needs_text_ops(directory) else ""
        command = [self.program, library, directory, *tensor_names, str(threads), *texts]
        result = subprocess.run(list(map(os.fsencode, command)), capture_output=True, timeout=300)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        records = [x.split("\x1f")[:-1] for x in result.stdout.decode().split("\x1e")[:-1]]
        starts = range(0, len(records), len(outputs))
        return [dict(zip(outputs, records[start:], strict=False)) for start in starts]
