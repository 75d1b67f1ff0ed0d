"""Every task through Python, its SavedModel and the command line, against its baseline.

Run as `python -m benchmarks.tasks [PATTERN ...]`, where a glob like `'*translate'` selects cases.
"""

import fnmatch
import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tf_nlm
from benchmarks.cases import CASES, CLASSIFIER, Case
from benchmarks.measure import measure_milliseconds, measure_seconds, print_table
from benchmarks.peers import Call, create_baseline
from benchmarks.served import load_signature

SERVED_BATCH_SIZE = 64
PYTHON_SCRIPT = """
import tf_nlm
from benchmarks.cases import CASES
CASES[int(case_index)].call(tf_nlm.zoo.load(path), [row])
"""
SESSION_SCRIPT = """
from pathlib import Path
from benchmarks.cases import CASES
from benchmarks.served import load_signature
run_signature = load_signature(Path(path), CASES[int(case_index)].signature)
run_signature([Path(row) if Path(row).is_file() else row])
"""

Row = dict[str, object]


def measure_cold_start(code: str, *arguments: object) -> float:
    """Returns the seconds that `code` takes in a new process, excluding TensorFlow's import."""
    preamble = "import sys, time, tensorflow; case_index, path, row = sys.argv[1:]; "
    preamble += "start_time = time.monotonic()"
    return float(
        run_python("-c", f"{preamble}{code}print(time.monotonic() - start_time)", *arguments)
    )


def run_python(*arguments: object) -> bytes:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def measure_case(case: Case, directory: Path) -> tuple[Row, Row, Row]:
    model, inputs = case.load_model(), case.load_inputs()[: case.large_input_count]
    source = tf_nlm.zoo.save(model, directory / "model") if case.model == CLASSIFIER else case.model
    export_directory = tf_nlm.serving.export(model, directory / "export")
    session = load_signature(export_directory, case.signature)
    baseline = create_baseline(case, model)

    def run_export(rows: list[Any]) -> None:
        for start in range(0, len(rows), SERVED_BATCH_SIZE):
            session(rows[start : start + SERVED_BATCH_SIZE])

    def measure_command(rows: list[Any]) -> float:
        (directory / "rows.txt").write_text("\n".join(map(str, rows)), encoding="utf-8")
        arguments = case.method_name.replace("_", "-"), source, "--file", directory / "rows.txt"
        return measure_seconds(lambda: run_python("-m", "tf_nlm", *arguments))

    calls: dict[str, Call] = {"Python": functools.partial(case.call, model), "export": run_export}
    if baseline:
        calls["baseline"] = baseline[1]
    single_times = measure_milliseconds(
        {k: functools.partial(x, inputs[:1]) for k, x in calls.items()}, 3
    )
    batch_calls = {
        k: functools.partial(calls[k], inputs[:SERVED_BATCH_SIZE]) for k in ("Python", "export")
    }
    batch_times = measure_milliseconds(batch_calls, 2)
    large_times = {
        name: measure_seconds(functools.partial(call, inputs)) for name, call in calls.items()
    }

    def format_speedup(times: dict[str, float]) -> str:
        return f"{times['baseline'] / times['Python']:.2f}x {baseline[0]}" if baseline else ""

    def format_export_time(times: dict[str, float]) -> str:
        return f"{times['export']:.1f} ({times['export'] / times['Python']:.2f}x)"

    case_index = CASES.index(case)
    warm_row = {
        "1, Python": single_times["Python"],
        "1, export": format_export_time(single_times),
        "1, speed": format_speedup(single_times),
    }
    warm_row |= {"64, Python": batch_times["Python"], "64, export": format_export_time(batch_times)}
    large_row = {
        "inputs": len(inputs),
        **{name: f"{large_times[name]:.2f}" for name in batch_calls},
    }
    large_row |= {"command": measure_command(inputs), "speed": format_speedup(large_times)}
    cold_row: Row = {
        "Python": measure_cold_start(PYTHON_SCRIPT, case_index, source, inputs[0]),
        "export": measure_cold_start(SESSION_SCRIPT, case_index, export_directory, inputs[0]),
        "whole command": measure_command(inputs[:1]),
    }
    return warm_row, large_row, cold_row


def main() -> None:
    rows: list[list[Row]] = []
    for case in CASES:
        if any(fnmatch.fnmatch(case.name, pattern) for pattern in sys.argv[1:] or ["*"]):
            with tempfile.TemporaryDirectory() as directory:
                rows.append(
                    [{"call": case.name, **row} for row in measure_case(case, Path(directory))]
                )
            print(*rows[-1], file=sys.stderr)
    import_seconds = measure_seconds(lambda: run_python("-c", "import tensorflow"))
    titles = (
        "Milliseconds per call, for 1 input and for 64",
        "Seconds for a large input",
        f"Seconds to a first result, excluding {import_seconds:.1f} to import TensorFlow",
    )
    for title, table in zip(titles, zip(*rows, strict=True), strict=True):
        print_table(title, table)


if __name__ == "__main__":
    main()
