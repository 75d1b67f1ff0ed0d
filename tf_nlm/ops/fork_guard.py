"""Turns the deadlock of TensorFlow or JAX in a forked process into an error."""

import os

_runtime_process_id: int | None = None


def check_not_forked() -> None:
    """Records the first process that calls it, and raises in a fork of that process.

    A fork inherits the runtime's thread pools but not their threads, so its ops never finish.

    Raises:
        RuntimeError: If a parent process has used the runtime.
    """
    global _runtime_process_id
    _runtime_process_id = _runtime_process_id or os.getpid()
    if _runtime_process_id != os.getpid():
        raise RuntimeError(
            "this process was forked after its parent had used a model, and would deadlock. Use "
            'the spawn start method, as in multiprocessing.get_context("spawn").Pool(), and load '
            "the model in each worker"
        )
