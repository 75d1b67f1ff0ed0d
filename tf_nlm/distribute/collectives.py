"""Collective ops that make `tf.distribute` replicas train like one device on the global batch.

Without a strategy, and on Keras's other backends, each function is a no-op.
"""

import contextlib
import random
from typing import Any

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor


def get_strategy(model: keras.Model) -> Any:
    """Returns the strategy under which `model` was created, or None if it has one replica."""
    strategy = getattr(model, "distribute_strategy", None)
    return strategy if strategy and strategy.num_replicas_in_sync > 1 else None


def get_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope in which to create further variables of `model`."""
    return strategy.scope() if (strategy := get_strategy(model)) else contextlib.nullcontext()


def get_replica_context() -> Any:
    """Returns the context of the replica that runs this step, or None if there is only one."""
    if keras.backend.backend() != "tensorflow":
        return None
    import tensorflow as tf

    replica = tf.distribute.get_replica_context()
    return replica if replica and replica.num_replicas_in_sync > 1 else None


def get_replica_count() -> int:
    return int(replica.num_replicas_in_sync) if (replica := get_replica_context()) else 1


def all_reduce_sum(values: Any) -> Any:
    """Returns the sum of `values` over the replicas.

    The replicas share their layers, and their threads switch at this call. So read the model's
    `losses` before calling it.
    """
    return replica.all_reduce("SUM", values) if (replica := get_replica_context()) else values


def get_replica_weight(size: Tensor) -> Tensor:
    """Returns `size` over its sum across replicas: the weight of this replica's mean."""
    if not get_replica_context():
        return 1.0
    size = ops.cast(size, "float32")
    return ops.divide_no_nan(size, all_reduce_sum(size))


def scale_replica_mean(mean: Tensor, size: Tensor) -> Tensor:
    """Scales this replica's `mean` over `size` elements to its term of the global mean.

    The result has the gradient of that term. Its value is the global mean over the replica count,
    because Keras multiplies the logged loss by that count.
    """
    if not get_replica_context():
        return mean
    weighted_mean = ops.where(size > 0, mean, 0.0) * get_replica_weight(size)
    global_mean = all_reduce_sum(ops.stop_gradient(weighted_mean))
    return weighted_mean + ops.stop_gradient(global_mean / get_replica_count() - weighted_mean)


def get_replica_row_indices(row_count: Tensor) -> Tensor:
    """Returns the indices of this replica's rows in the global batch."""
    replica_id = get_replica_context().replica_id_in_sync_group
    replica_count = get_replica_count()
    is_earlier = ops.arange(replica_count) < replica_id
    sizes = all_reduce_sum(ops.one_hot(replica_id, replica_count) * ops.cast(row_count, "float32"))
    return ops.cast(ops.sum(ops.where(is_earlier, sizes, 0.0)), "int32") + ops.arange(row_count)


def spans_workers(strategy: Any) -> bool:
    return bool(strategy and len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync)


def all_gather_ints(strategy: Any, values: list[int]) -> list[list[int]]:
    """Returns every replica's `values`, the chief's first. Blocks until all workers call it."""
    import tensorflow as tf

    per_replica = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([values], tf.int64)
    )
    gathered: list[list[int]] = strategy.gather(per_replica, axis=0).numpy().tolist()
    return gathered


def broadcast_random_state(strategy: Any) -> None:
    """Copies the chief's state of Python's `random`, which seeds the datasets, to each worker."""
    if spans_workers(strategy):
        version, state, next_gaussian = random.getstate()
        random.setstate((version, tuple(all_gather_ints(strategy, list(state))[0]), next_gaussian))
