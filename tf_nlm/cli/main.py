"""The entry point. Results go to stdout; invalid input gives a one-line error and status 2."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tf_nlm.cli.arguments import parse_arguments
from tf_nlm.cli.commands import train
from tf_nlm.training.cluster import LostWorkerError

EXIT_USAGE_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141
RESTART_COUNT_VARIABLE, MAX_RESTARTS = "TF_NLM_RESTARTS", 100


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `tf-nlm` command.

    Args:
        arguments: The command-line arguments. By default `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    options = parse_arguments(arguments)
    # TensorFlow's C++ logging starts at import, before any Python setting applies.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if options.command is not train or "KERAS_BACKEND" not in os.environ:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # Only training runs on Keras's other backends.
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status: int | None = options.command(options)
            sys.stdout.flush()
        except BrokenPipeError:  # As in `tf-nlm score ... | head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return EXIT_BROKEN_PIPE
        except (OSError, ValueError) as error:
            if isinstance(error, LostWorkerError) and arguments is None:
                _restart_process(error)
            print(f"tf-nlm: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return EXIT_USAGE_ERROR
        except KeyboardInterrupt as interrupt:
            notes = getattr(interrupt, "__notes__", [])
            print("; ".join(["tf-nlm: interrupted", *notes]), file=sys.stderr)
            return EXIT_INTERRUPTED
    return status or 0


def _restart_process(reason: Exception) -> None:
    """Re-executes this process, which then waits for the other workers and resumes training."""
    restart_count = int(os.environ.get(RESTART_COUNT_VARIABLE, 0))
    if restart_count < MAX_RESTARTS:
        print(f"tf-nlm: {reason}; starting again, and waiting for it", file=sys.stderr, flush=True)
        environment = {**os.environ, RESTART_COUNT_VARIABLE: str(restart_count + 1)}
        os.execve(sys.executable, sys.orig_argv, environment)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"tf-nlm: {message}", file=sys.stderr)
