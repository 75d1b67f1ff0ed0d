"""Chooses the `tf.distribute` strategy of a run, and synchronizes its workers."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from tf_nlm.common.validation import check_positive


class LostWorkerError(ConnectionError):
    """Another worker has stopped. TensorFlow cannot rejoin a cluster, so all must restart."""


class Cluster:
    """This process's role in the cluster that `TF_CONFIG` describes, or a single worker."""

    def __init__(self, replicas: int = 1) -> None:
        check_positive(replicas=replicas)
        self._replica_count = replicas
        self._strategy: Any = None
        self.size, self.is_chief = _parse_tf_config(os.environ.get("TF_CONFIG") or "{}")
        if self.size > 1 and replicas > 1:
            raise ValueError(
                "under TF_CONFIG each worker uses all its GPUs, so give no replicas. "
                f"Received: replicas={replicas}"
            )

    @contextlib.contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Waits for the other workers. Models created in the scope are replicated."""
        if self.size == 1 and self._replica_count == 1:
            yield
            return
        import keras

        if keras.backend.backend() != "tensorflow":
            raise ValueError("several replicas or workers need Keras's TensorFlow backend")
        import tensorflow as tf

        try:
            self._strategy = self._create_strategy()
            with self._strategy.scope():
                yield
        except tf.errors.OpError as error:
            is_remote = isinstance(
                error,
                tf.errors.UnavailableError
                | tf.errors.AbortedError
                | tf.errors.CancelledError
                | tf.errors.DeadlineExceededError,
            )
            if self.size == 1 or not is_remote:
                raise
            raise LostWorkerError("another worker has stopped") from error

    def assert_equal_on_workers(self, values: list[int], message: str) -> None:
        """Waits for every worker, and raises `ValueError(message)` unless `values` all match."""
        if self.size > 1:
            from tf_nlm.distribute.collectives import all_gather_ints

            if any(other != values for other in all_gather_ints(self._strategy, values)):
                raise ValueError(message)

    def _create_strategy(self) -> Any:
        import tensorflow as tf

        if tf.distribute.has_strategy():
            return tf.distribute.get_strategy()
        if self.size > 1:
            return tf.distribute.MultiWorkerMirroredStrategy()
        device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        if device_type == "CPU":
            logical_devices = [tf.config.LogicalDeviceConfiguration()] * self._replica_count
            with contextlib.suppress(RuntimeError):  # Too late, once TensorFlow has run an op.
                tf.config.set_logical_device_configuration(
                    tf.config.list_physical_devices("CPU")[0], logical_devices
                )
        devices = tf.config.list_logical_devices(device_type)
        if len(devices) < self._replica_count:
            raise ValueError(
                f"{self._replica_count} replicas need as many devices, and TensorFlow has "
                f"{len(devices)} of type {device_type}"
            )
        return tf.distribute.MirroredStrategy(devices[: self._replica_count])


def _parse_tf_config(tf_config: str) -> tuple[int, bool]:
    """Returns the number of workers, and whether this process is the chief."""
    try:
        config = json.loads(tf_config)
        jobs = config.get("cluster")
        if not jobs:
            return 1, True
        task_type, index = config["task"]["type"], int(config["task"].get("index", 0))
        if unsupported_jobs := jobs.keys() - {"chief", "worker"}:
            raise ValueError(
                f"it has the job {min(unsupported_jobs)}, where only chief and worker can be"
            )
        if not 0 <= index < len(jobs.get(task_type, ())):
            raise ValueError(f"its cluster has no {task_type} {index}")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"TF_CONFIG does not describe a cluster: {error!r}") from error
    chief_type = "chief" if "chief" in jobs else "worker"
    return sum(map(len, jobs.values())), (task_type, index) == (chief_type, 0)
