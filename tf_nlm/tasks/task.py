"""The base Keras model: default loss and metrics, fork checks and distributed training."""

from typing import Any

import keras
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.distribute import collectives, keras_overrides
from tf_nlm.layers.keras_masks import get_keras_mask
from tf_nlm.ops.fork_guard import check_not_forked
from tf_nlm.ops.tensors import Tensor


class Task(keras.Model):
    """A `keras.Model` that supplies its own default loss and metrics."""

    def __init__(self, **kwargs: Any) -> None:
        check_not_forked()
        super().__init__(**kwargs)
        collectives.broadcast_random_state(collectives.get_strategy(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_not_forked()
        return super().__call__(*args, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """Trains the model. See `keras.Model.fit`."""
        check_not_forked()
        return super().fit(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the loss and metrics on a dataset. See `keras.Model.evaluate`."""
        check_not_forked()
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the model's outputs on a dataset. See `keras.Model.predict`."""
        check_not_forked()
        return super().predict(*args, **kwargs)

    def get_base_config(self) -> dict[str, Any]:
        """Returns the config entries common to all Keras models."""
        return {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}

    def get_default_loss(self) -> Any:
        """Returns the loss on the model's logits that `compile` uses if it is given none."""
        return None

    def get_default_metrics(self) -> list[keras.Metric] | None:
        """Returns the metrics that `compile` uses if it is given none."""
        return None

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Configures training as in Keras, with task defaults for `loss` and `metrics`."""
        with collectives.get_scope(self):
            # By name, Keras's cross-entropy expects probabilities, and tasks return logits.
            if loss in (None, "sparse_categorical_crossentropy"):
                loss = self.get_default_loss() or loss
            metrics = self.get_default_metrics() if metrics is None else metrics
            super().compile(optimizer, loss, loss_weights, metrics, *args, **kwargs)
        if collectives.get_strategy(self) and self.optimizer is not None:
            keras_overrides.clip_after_all_reduce(self.optimizer)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded model and builds its optimizer."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """Returns the loss, weighting replicas by label count rather than equally as Keras does."""
        loss = super().compute_loss(x, y, y_pred, sample_weight, training)
        if not collectives.get_replica_context() or getattr(self.loss, "reduction", None) == "sum":
            return loss
        mask = get_keras_mask(y_pred)
        label_count = ops.sum(ops.cast(y != IGNORE if mask is None else mask, "float32"))
        return collectives.scale_replica_mean(loss * collectives.get_replica_count(), label_count)

    def train_step(self, *args: Any) -> Any:
        """Runs one training step and returns its logs."""
        return keras_overrides.expand_scalar_logs(super().train_step(*args))

    def test_step(self, *args: Any) -> Any:
        """Runs one evaluation step and returns its logs."""
        return keras_overrides.expand_scalar_logs(super().test_step(*args))

    _maybe_symbolic_build = keras_overrides.build_unless_distributed
