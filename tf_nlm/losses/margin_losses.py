"""The binary classification losses that Keras lacks.

Each is a function of the margin: the score for a label above 0, and minus the score for others.
"""

import keras
from keras import ops

from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
def zero_one(labels: Tensor, scores: Tensor) -> Tensor:
    """Computes the 0-1 loss: 1 unless the margin is positive. It has no gradient for training.

    Args:
        labels: As many values as `scores`. Those above 0 mark the positive class.
        scores: The raw scores of the positive class.

    Returns:
        The mean loss over the last axis.
    """
    margins = _compute_margins(labels, scores)
    return ops.mean(ops.cast(margins <= 0, margins.dtype), axis=-1)


@keras.saving.register_keras_serializable("tf_nlm")
def logistic(labels: Tensor, scores: Tensor) -> Tensor:
    """Computes `log(1 + exp(-margin))`, the binary cross-entropy.

    Args:
        labels: As many values as `scores`. Those above 0 mark the positive class.
        scores: The raw scores of the positive class.

    Returns:
        The mean loss over the last axis.
    """
    return ops.mean(ops.softplus(-_compute_margins(labels, scores)), axis=-1)


@keras.saving.register_keras_serializable("tf_nlm")
def exponential(labels: Tensor, scores: Tensor) -> Tensor:
    """Computes `exp(-margin)`, the loss of AdaBoost.

    Args:
        labels: As many values as `scores`. Those above 0 mark the positive class.
        scores: The raw scores of the positive class.

    Returns:
        The mean loss over the last axis.
    """
    return ops.mean(ops.exp(-_compute_margins(labels, scores)), axis=-1)


def _compute_margins(labels: Tensor, scores: Tensor) -> Tensor:
    scores = ops.convert_to_tensor(scores)
    return ops.where(ops.greater(ops.reshape(labels, ops.shape(scores)), 0), scores, -scores)
