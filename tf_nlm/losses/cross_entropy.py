"""The fused cross-entropy as a Keras loss."""

from typing import Any

import keras
from keras import ops

from tf_nlm.layers.keras_masks import attach_keras_mask
from tf_nlm.ops.cross_entropy import softmax_cross_entropy
from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.tensors import Tensor

NO_IGNORE_CLASS = -(2**31)


@keras.saving.register_keras_serializable("tf_nlm")
class SparseCategoricalCrossentropy(keras.losses.Loss):
    """Replaces `keras.losses.SparseCategoricalCrossentropy(from_logits=True)`, with equal results.

    Keras applies masks, sample weights and the reduction.

    Args:
        from_logits: Must be true.
        ignore_class: The label of tokens that are excluded from the loss.
        reduction, name, dtype: As in `keras.losses.Loss`.
        axis: The class axis of the logits.
        label_smoothing, z_loss: As in `tf_nlm.ops.softmax_cross_entropy`.

    Raises:
        ValueError: If `from_logits` is false, or `label_smoothing` or `z_loss` is out of range.

    >>> round(float(SparseCategoricalCrossentropy(from_logits=True)([0], ops.ones((1, 2)))), 4)
    0.6931
    """

    def __init__(
        self,
        from_logits: bool = True,
        ignore_class: int | None = None,
        reduction: str | None = "sum_over_batch_size",
        axis: int = -1,
        name: str = "sparse_categorical_crossentropy",
        dtype: Any = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
    ) -> None:
        if not from_logits:
            raise ValueError(
                "from_logits must be True: this loss takes logits, so remove the model's softmax"
            )
        super().__init__(name=name, reduction=reduction, dtype=dtype)
        self.ignore_class = ignore_class
        self.axis = axis
        ignore_index = NO_IGNORE_CLASS if ignore_class is None else ignore_class
        self.objective = CrossEntropyOptions(ignore_index, label_smoothing, z_loss)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """Returns the loss of each token, given the labels `y_true` and the logits `y_pred`."""
        logits = y_pred if self.axis == -1 else ops.moveaxis(y_pred, self.axis, -1)
        labels = standardize_labels(y_true, logits)
        losses = softmax_cross_entropy(labels, logits, **vars(self.objective))
        if self.ignore_class is None:
            return losses
        # The mask excludes the ignored tokens from Keras's mean.
        return attach_keras_mask(losses, labels != self.ignore_class)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor arguments."""
        config = {**vars(self.objective), "ignore_class": self.ignore_class, "axis": self.axis}
        return {**super().get_config(), **config}


def standardize_labels(y_true: Tensor, predictions: Tensor) -> Tensor:
    """Returns int32 labels from `y_true`, which may be floats with a last axis of size 1."""
    labels = ops.cast(y_true, "int32")
    has_extra_axis = len(labels.shape) == len(predictions.shape) and labels.shape[-1] == 1
    return labels[..., 0] if has_extra_axis else labels
