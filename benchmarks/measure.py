"""Timing functions and Markdown table output."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

COOLDOWN_SECONDS = 0.15

Rows = Iterator[dict[str, object]]


def measure_milliseconds(
    steps: Mapping[str, Callable[[], Any]], rounds: int = 5
) -> dict[str, float]:
    """Returns each step's median time. Steps are interleaved, so drift affects all equally."""
    repeat_counts = {}
    for name, step in steps.items():
        step()  # Traces or compiles.
        repeat_counts[name] = max(1, min(50, int(0.1 / measure_seconds(step))))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(COOLDOWN_SECONDS)  # Another library's idle threads may still be spinning.
            times[name] += [measure_seconds(step) for _ in range(repeat_counts[name])]
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def measure_seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def print_table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    """Prints a Markdown table, each row as soon as it is measured."""
    print(f"\n{title}\n")
    for index, row in enumerate(rows):
        if index == 0:
            print("|", " | ".join(row), "|\n|" + " --- |" * len(row))
        fields = (
            f"{value:.1f}" if isinstance(value, float) else str(value) for value in row.values()
        )
        print("|", " | ".join(fields), "|", flush=True)


def print_selected_tables(
    description: str | None, **tables: tuple[str, Callable[[], Rows]]
) -> None:
    """Prints the tables named by `--tables`, or all. Each is a title and a row generator."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    for name in parser.parse_args().tables:
        title, rows = tables[name]
        print_table(title, rows())
