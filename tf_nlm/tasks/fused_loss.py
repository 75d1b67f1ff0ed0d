"""Runs Keras's `fit` and `evaluate` on the fused linear cross-entropy."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_choice
from tf_nlm.distribute import collectives
from tf_nlm.layers.keras_masks import attach_keras_mask, get_keras_mask
from tf_nlm.losses.cross_entropy import SparseCategoricalCrossentropy, standardize_labels
from tf_nlm.ops.cross_entropy import GRADIENTS, compute_token_weights
from tf_nlm.ops.cross_entropy.options import CrossEntropyOptions
from tf_nlm.ops.tensors import Tensor

if TYPE_CHECKING:
    from tf_nlm.tasks.task import Task as MixinBase
else:
    MixinBase = object

_active_model: contextvars.ContextVar[Any] = contextvars.ContextVar("stepping", default=None)


class Perplexity(keras.metrics.Mean):
    """exp(total loss / total tokens), from each batch's mean loss weighted by its tokens."""

    def get_mean_loss(self) -> Tensor:
        return super().result()

    def result(self) -> Tensor:
        return ops.exp(self.get_mean_loss())


class FusedLossMixin(MixinBase):
    """A mixin for a `Task` with `compute_hidden_states` and a `VocabularyHead` named `head`.

    Calling the model returns logits. Inside a training or test step it returns hidden states
    instead, and `compute_loss` applies the head, so Keras's steps run unchanged on every backend.
    """

    def __init__(self, gradient: str, **kwargs: Any) -> None:
        check_choice("gradient", gradient, GRADIENTS)
        seeds = keras.random.SeedGenerator()  # Created first: seeded weights depend on the order.
        super().__init__(**kwargs)
        self.gradient = gradient
        self._seeds = seeds
        self._perplexity = Perplexity(name="perplexity")

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        """Returns the input of `head`, `[..., width]`."""
        raise NotImplementedError

    @property
    def is_in_fused_step(self) -> bool:
        """Whether the caller is inside this model's `train_step` or `test_step`."""
        return _active_model.get() is self

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns logits `[..., vocabulary]`, or hidden states if `is_in_fused_step`."""
        hidden = self.compute_hidden_states(inputs, training)
        return hidden if self.is_in_fused_step else self.head(hidden)

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        """Configures training as in Keras, but `loss` is optional.

        Sparse categorical cross-entropy, by name or as an object, selects the fused op. Any other
        loss, and any metric, receives materialized logits. Metrics exclude padding.

        Raises:
            ValueError: If `loss_weights` is passed with the fused loss.
        """
        loss = loss or self.get_default_loss()
        metrics = self.get_default_metrics() if metrics is None else metrics
        fused = _convert_to_fused_loss(loss)
        if fused and loss_weights is not None:
            raise ValueError(
                f"`loss_weights` must be None for a single loss. Received: {loss_weights}"
            )
        self._cross_entropy_options = (
            fused.objective if fused else CrossEntropyOptions(IGNORE, 0.0, 0.0)
        )
        self._fused_reduction = fused.reduction if fused else None
        metrics = keras.tree.flatten([metrics or [], weighted_metrics or []])
        metrics = [metric for metric in metrics if metric != "perplexity"]  # Always reported.
        self._has_metrics = bool(metrics)
        super().compile(optimizer, fused or loss, loss_weights, [], metrics, **kwargs)

    def train_step(self, *args: Any) -> Any:
        return self._run_fused_step(super().train_step, args)

    def test_step(self, *args: Any) -> Any:
        return self._run_fused_step(super().test_step, args)

    def _run_fused_step(self, step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        token = _active_model.set(self)
        try:
            return step(*args)
        finally:
            _active_model.reset(token)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """Returns the loss, using the fused op inside a training or test step."""
        labels, weights = self._get_labels_and_weights(y, y_pred, sample_weight)
        if self.is_in_fused_step:
            mean = self.head.loss(
                ops.where(weights == 0, IGNORE, labels),  # The kernel skips these altogether.
                y_pred,
                weights=weights,
                gradient=self.gradient if training else "exact",
                seed=self._seeds,
                **vars(dataclasses.replace(self._cross_entropy_options, ignore_class=IGNORE)),
            )
            count = ops.sum(weights)
            self._perplexity.update_state(mean, sample_weight=count)
            if self._fused_reduction:
                penalty = sum(
                    ops.sum(ops.cast(layer_loss, mean.dtype)) for layer_loss in self.losses
                )
                is_sum = self._fused_reduction == "sum"
                scale = count if is_sum else collectives.get_replica_weight(count)
                return mean * scale + penalty * collectives.get_replica_weight(ops.shape(labels)[0])
        labels, logits, weights = self._prepare_keras_loss_inputs(labels, y_pred, weights)
        return super().compute_loss(x, labels, logits, weights, training)

    def compute_metrics(
        self, x: Any, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Updates the metrics from logits, excluding padding, and returns their values."""
        if self._has_metrics:
            labels, weights = self._get_labels_and_weights(y, y_pred, sample_weight)
            y, y_pred, sample_weight = self._prepare_keras_loss_inputs(labels, y_pred, weights)
        return dict(super().compute_metrics(x, y, y_pred, sample_weight))

    def get_metrics_result(self) -> dict[str, Tensor]:
        """Returns the metric values, with the fused loss averaged over tokens."""
        results = dict(super().get_metrics_result())
        if self._fused_reduction:  # Keras weights its mean by rows, not by tokens.
            results["loss"] = self._perplexity.get_mean_loss()
        if self.compiled and (
            self._cross_entropy_options.label_smoothing or self._cross_entropy_options.z_loss
        ):
            del results["perplexity"]  # exp(loss) is not a perplexity with these terms.
        return results

    def _get_labels_and_weights(
        self, y: Tensor, y_pred: Tensor, sample_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns labels, and weights from `sample_weight`, the mask and ignored classes."""
        if y is None:
            raise ValueError(
                "each batch must be a pair of inputs and labels, such as (ids, next ids)"
            )
        labels = standardize_labels(y, y_pred)
        if sample_weight is not None:  # Keras aligns weights with the leading axes.
            while len(sample_weight.shape) < len(labels.shape):
                sample_weight = sample_weight[..., None]
            if len(sample_weight.shape) > len(labels.shape):
                sample_weight = ops.squeeze(sample_weight, -1)
        weights = compute_token_weights(labels, sample_weight, IGNORE, "float32")
        weights = compute_token_weights(
            labels, weights, self._cross_entropy_options.ignore_class, "float32"
        )
        mask = get_keras_mask(y_pred)
        return labels, weights if mask is None else weights * ops.cast(mask, "float32")

    def _prepare_keras_loss_inputs(
        self, labels: Tensor, y_pred: Tensor, weights: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns labels, masked logits and weights for a built-in Keras loss or metric."""
        logits = self.head(y_pred) if self.is_in_fused_step else y_pred
        return ops.where(weights == 0, 0, labels), attach_keras_mask(logits, weights != 0), weights


def _convert_to_fused_loss(loss: Any) -> SparseCategoricalCrossentropy | None:
    """Returns the fused equivalent of `loss`, or `None` if it is not sparse cross-entropy."""
    if isinstance(loss, list | tuple) and len(loss) == 1:
        (loss,) = loss
    resolved = keras.losses.get(loss)
    if resolved is None or resolved is keras.losses.sparse_categorical_crossentropy:
        return SparseCategoricalCrossentropy()
    if type(resolved) not in (
        SparseCategoricalCrossentropy,
        keras.losses.SparseCategoricalCrossentropy,
    ):
        return None
    config = {**resolved.get_config(), "from_logits": True}
    if config["reduction"] in (None, "none"):
        config["reduction"] = "sum"  # Keras differentiates the sum of an unreduced loss.
    return SparseCategoricalCrossentropy(**config)
