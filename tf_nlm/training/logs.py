"""Logs a run's metrics as CSV, and for TensorBoard if it is installed."""

import importlib.util
from pathlib import Path
from typing import Any

from tf_nlm.common.atomic_files import report_disk_full
from tf_nlm.zoo.model_directory import CSV_LOG, LOGS


class MetricsLog:
    """`size` is the valid length of the CSV file in bytes. A resumed run truncates it to that."""

    def __init__(self, output_directory: Path, columns: list[str], size: int) -> None:
        self._path = output_directory / LOGS / CSV_LOG
        self._columns = list(dict.fromkeys(columns))
        self._summary_writer: Any = None
        self.size = min(size, self._path.stat().st_size) if self._path.exists() else 0

    def write(self, step: int, values: dict[str, float]) -> None:
        fields = [f"{values[name]:.6g}" if name in values else "" for name in self._columns]
        header = [] if self.size else [["step", *self._columns]]
        rows = [*header, [str(step), *fields]]
        with report_disk_full(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                file.truncate(self.size)
                byte_count = file.write("".join(",".join(row) + "\n" for row in rows).encode())
        self.size += byte_count
        if self._summary_writer is None and importlib.util.find_spec("tensorboard"):
            from tensorboard.summary import Writer

            self._summary_writer = Writer(str(self._path.parent))
        if self._summary_writer is not None:
            for name, value in values.items():
                self._summary_writer.add_scalar(name, value, step)
            self._summary_writer.flush()

    def close(self) -> None:
        if self._summary_writer is not None:
            self._summary_writer.close()
