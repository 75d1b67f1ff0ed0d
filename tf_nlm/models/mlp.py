"""The multi-layer perceptron."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_nlm.common.validation import check_positive
from tf_nlm.layers.activations import get_activation
from tf_nlm.losses.registry import LOSSES, get_loss
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class MLP(keras.Model):
    """Rumelhart, Hinton and Williams (1986). Maps `[..., features]` to scores `[..., outputs]`.

    `compile` accepts the names in `tf_nlm.losses.LOSSES` for `loss` and in `metrics`.

    Args:
        widths: The number of units in each hidden layer. If empty, the model is linear.
        outputs: The number of scores. The output layer has no activation.
        activation: The hidden layers' activation. See `tf_nlm.layers.get_activation`.
        residual: Whether a hidden layer's input is added to its output when their sizes match (He
            et al. 2016), which lets the gradient bypass the layer.

    >>> model = MLP([8, 8], activation="gaussian", residual=True)
    >>> model.compile("adam", loss="logistic", metrics=["zero_one"])
    >>> tuple(model(keras.ops.ones((4, 2))).shape)
    (4, 1)
    """

    def __init__(
        self,
        widths: Sequence[int] = (64,),
        outputs: int = 1,
        activation: str = "tanh",
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        check_positive(outputs=outputs, widths=min(widths, default=1))
        super().__init__(**kwargs)
        policy = self.dtype_policy
        function = get_activation(activation)
        self.activation = activation
        self.residual = residual
        self.hidden = [keras.layers.Dense(width, function, dtype=policy) for width in widths]
        self.head = keras.layers.Dense(outputs, dtype=policy)

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        for layer in (*self.hidden, self.head):
            layer.build(inputs_shape)
            inputs_shape = (*inputs_shape[:-1], layer.units)

    def call(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = x + layer(x) if self.residual and x.shape[-1] == layer.units else layer(x)
        return self.head(x)

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        def resolve_loss(name: str) -> Any:
            if name == "cross_entropy" and self.head.units == 1:
                name = "logistic"  # A softmax over one score would be constant.
            return get_loss(name)

        def resolve_metric(identifier: Any) -> Any:
            if isinstance(identifier, str) and identifier in LOSSES:
                return keras.metrics.MeanMetricWrapper(resolve_loss(identifier), name=identifier)
            return identifier

        loss = resolve_loss(loss) if isinstance(loss, str) else loss
        metrics = keras.tree.map_structure(resolve_metric, metrics)
        super().compile(optimizer, loss, loss_weights, metrics, **kwargs)

    def get_config(self) -> dict[str, Any]:
        sizes = {"widths": [layer.units for layer in self.hidden], "outputs": self.head.units}
        options = {"activation": self.activation, "residual": self.residual}
        return {**super().get_config(), **sizes, **options}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)
