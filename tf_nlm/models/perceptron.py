"""The threshold perceptron."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.losses.margin_losses import zero_one
from tf_nlm.ops.tensors import Tensor


@keras.saving.register_keras_serializable("tf_nlm")
class Perceptron(keras.Model):
    """Rosenblatt (1958). Maps `[batch, features]` to `[batch]`: 1 if `x . w + b > 0`, else 0.

    `fit` applies the perceptron rule and needs no `compile`: for each example whose margin is not
    positive, it adds `learning_rate * sign * x` to `w`. Examples are processed sequentially, so the
    batch size has no effect. A label above 0 is positive. The logged `loss` is the error rate, and
    an epoch without errors has found a separating hyperplane.

    Args:
        learning_rate: The step size of an update.

    Raises:
        ValueError: If `learning_rate` is not positive.

    >>> inputs = ops.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
    >>> model = Perceptron()
    >>> _ = model.fit(inputs, ops.array([0, 0, 0, 1]), epochs=10, shuffle=False, verbose=0)
    >>> model(inputs).numpy().tolist()
    [0, 0, 0, 1]
    """

    def __init__(self, learning_rate: float = 1.0, **kwargs: Any) -> None:
        if not learning_rate > 0:
            raise ValueError(f"learning_rate must be above 0. Received: {learning_rate}")
        super().__init__(**kwargs)
        self.learning_rate = learning_rate
        self.compile(optimizer=None, loss=zero_one)

    def build(self, inputs_shape: Sequence[int | None]) -> None:
        if len(inputs_shape) != 2:
            raise ValueError(f"`inputs` must be [batch, features]. Received: {tuple(inputs_shape)}")
        self.kernel = self.add_weight(inputs_shape[1:], "zeros", name="kernel")
        self.bias = self.add_weight((), "zeros", name="bias")

    def compute_scores(self, inputs: Tensor) -> Tensor:
        """Returns `x . w + b` for each row of `inputs`. Its sign is the predicted class."""
        return ops.sum(ops.cast(inputs, self.compute_dtype) * self.kernel, axis=-1) + self.bias

    def call(self, inputs: Tensor) -> Tensor:
        return ops.cast(self.compute_scores(inputs) > 0, "int32")

    def train_step(self, data: Any) -> dict[str, Tensor]:
        inputs, signs, weights = self._unpack_batch(data)

        def update_weights(row: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            kernel, bias, errors = state
            is_error = signs[row] * (ops.sum(inputs[row] * kernel) + bias) <= 0
            error = ops.where(is_error, weights[row], 0)
            step = self.learning_rate * error * signs[row]
            return kernel + step * inputs[row], bias + step, errors + error

        initial_state = tuple(map(ops.convert_to_tensor, (self.kernel, self.bias, self.bias * 0)))
        kernel, bias, errors = ops.fori_loop(0, ops.shape(inputs)[0], update_weights, initial_state)
        self.kernel.assign(kernel)
        self.bias.assign(bias)
        return self._update_logs(errors, weights)

    def test_step(self, data: Any) -> dict[str, Tensor]:
        inputs, signs, weights = self._unpack_batch(data)
        is_error = (self(inputs) > 0) != (signs > 0)
        return self._update_logs(ops.sum(ops.where(is_error, weights, 0)), weights)

    def _unpack_batch(self, data: Any) -> tuple[Tensor, Tensor, Tensor]:
        inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        self(inputs)  # Builds the weights.
        signs = 2 * ops.cast(ops.cast(ops.reshape(labels, (-1,)), "float32") > 0, self.dtype) - 1
        weights = ops.ones_like(signs) if weights is None else ops.cast(weights, self.dtype)
        return ops.cast(inputs, self.dtype), signs, weights

    def _update_logs(self, errors: Tensor, weights: Tensor) -> dict[str, Tensor]:
        tracker, total = self.metrics[0], ops.sum(weights)
        tracker.update_state(ops.divide_no_nan(errors, total), sample_weight=total)
        return {"loss": tracker.result()}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "learning_rate": self.learning_rate}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Does nothing: the constructor compiles the model."""
