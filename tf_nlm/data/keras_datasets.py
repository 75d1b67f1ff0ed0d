"""Adapts batches for Keras: as a `tf.data.Dataset`, or as NumPy arrays on other backends."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tf_nlm.data.allocator import retain_freed_memory
from tf_nlm.data.batches import Batch, BatchGenerator
from tf_nlm.data.bptt import BpttBatches


class NumpyBatches(keras.utils.PyDataset):
    def __init__(self, create_batches: Callable[[], Sequence[Batch]]) -> None:
        super().__init__()
        self._create_batches = create_batches
        self.batches = create_batches()

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return self.batches[index]

    def on_epoch_end(self) -> None:
        self.batches = self._create_batches()


def create_dataset(batch_generator: BatchGenerator, shuffle: bool) -> Any:
    # Seeded from the `random` module, which `keras.utils.set_random_seed` seeds.
    rng = np.random.default_rng(random.getrandbits(64)) if shuffle else None
    return create_regenerating_dataset(lambda: batch_generator(rng))


def create_regenerating_dataset(create_batches: Callable[[], Sequence[Batch]]) -> Any:
    """Returns a dataset that calls `create_batches` each epoch. The batch count must not vary."""
    if keras.backend.backend() != "tensorflow":
        return NumpyBatches(create_batches)
    import tensorflow as tf

    def create_spec(x: Any) -> Any:
        return tf.TensorSpec([*[None] * min(x.ndim, 2), *x.shape[2:]], x.dtype)

    def get_batches() -> Sequence[Batch]:
        return precomputed.pop() if precomputed else create_batches()

    precomputed = [create_batches()]
    specs = tf.nest.map_structure(create_spec, precomputed[0][0])
    return _create_tf_dataset(get_batches, specs, len(precomputed[0]))


def create_bptt_dataset(windows: BpttBatches) -> Any:
    """Returns a dataset of the BPTT windows of a token stream."""
    if keras.backend.backend() != "tensorflow":
        return NumpyBatches(lambda: windows)
    import tensorflow as tf

    ids_spec = tf.TensorSpec([windows.batch_size, windows.length], tf.int32)
    specs = {"ids": ids_spec, "window": tf.TensorSpec([windows.batch_size], tf.int32)}, ids_spec
    return _create_tf_dataset(lambda: windows, specs, len(windows))


def get_bptt_batch_size(data: Any) -> int:
    """Returns the batch size of a BPTT dataset, or 0 for any other data."""
    if isinstance(data, NumpyBatches):
        return len(data[0][0].get("window", []))
    match getattr(data, "element_spec", None):
        case ({"window": window_spec}, *_):
            return int(window_spec.shape[0] or 0)
    return 0


def _create_tf_dataset(
    create_batches: Callable[[], Sequence[Batch]], specs: Any, batch_count: int
) -> Any:
    import tensorflow as tf

    def iterate_batches() -> Iterator[Batch]:
        retain_freed_memory()  # Here, since TensorFlow changes the allocator just before.
        yield from create_batches()

    options = tf.data.Options()
    # There is nothing to tune, and an epoch's end can wait a minute for the tuner's thread.
    options.autotune.enabled = False
    # Each worker of a cluster takes its rows of every batch.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = tf.data.Dataset.from_generator(iterate_batches, output_signature=specs)
    return dataset.apply(tf.data.experimental.assert_cardinality(batch_count)).with_options(options)
