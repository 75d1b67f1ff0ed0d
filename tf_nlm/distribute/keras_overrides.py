"""Corrections to Keras 3.16 under a strategy. Keras has no public hook for them."""

from typing import Any

import keras
from keras import ops

from tf_nlm.distribute.collectives import get_replica_context, get_strategy, spans_workers
from tf_nlm.ops.tensors import Tensor


def expand_scalar_logs(logs: Any) -> Any:
    """Adds a first axis to each log value, because Keras averages over it across workers."""
    if get_replica_context() and spans_workers(get_replica_context().strategy):
        return {name: ops.expand_dims(value, 0) for name, value in logs.items()}
    return logs


def clip_after_all_reduce(optimizer: Any) -> None:
    """Makes `optimizer` clip the summed gradients. Keras clips each replica's before the sum."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    clip = type(optimizer)._clip_gradients
    all_reduce = type(optimizer)._all_reduce_sum_gradients

    def all_reduce_and_clip(gradients: list[Tensor]) -> Any:
        import tensorflow as tf

        summed = all_reduce(optimizer, [(tf.convert_to_tensor(x), None) for x in gradients])
        return clip(optimizer, [gradient for gradient, _ in summed])

    if optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue:
        optimizer._clip_gradients = all_reduce_and_clip
        optimizer._all_reduce_sum_gradients = list


def build_unless_distributed(model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Replaces `Model._maybe_symbolic_build`. The first step builds the model anyway.

    Under a strategy, Keras builds on the mean of the replicas' first batches, which fails across
    workers, on masks and on unequal batch sizes.
    """
    if not get_strategy(model):
        keras.Model._maybe_symbolic_build(model, *args, **kwargs)
