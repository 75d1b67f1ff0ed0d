"""The recipes' optimizers: Muon on the inner matrices with AdamW on the rest, AdamW, or SGD."""

import math
from typing import Any

import keras
from keras import ops

from tf_nlm.ops.dispatch import has_gpu
from tf_nlm.ops.tensors import Tensor
from tf_nlm.training.recipe import TrainingConfig

MIN_FUSED_PARAMETERS = 30_000_000
"""With fewer parameters, compiling the step takes longer than it saves in a short run."""


class WarmupStableDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Linear warmup, a constant learning rate, then linear decay to 0 at the last step."""

    def __init__(self, peak: float, steps: int, warmup_steps: int, decay_steps: int) -> None:
        self.peak = peak
        self.steps = steps
        self.warmup_steps = warmup_steps
        self.decay_steps = decay_steps

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.cast(step, "float32")
        warmup_factor = (step + 1) / max(self.warmup_steps, 1)
        decay_factor = (self.steps - step) / max(self.decay_steps, 1)
        return self.peak * ops.clip(ops.minimum(warmup_factor, decay_factor), 0.0, 1.0)

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))


class StepDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Multiplies another schedule by `factor` at `first_step` and after every `period` more."""

    def __init__(
        self, schedule: WarmupStableDecay, factor: float, first_step: int, period: int
    ) -> None:
        self.schedule = schedule
        self.factor = factor
        self.first_step = first_step
        self.period = period

    def __call__(self, step: Tensor) -> Tensor:
        decay_count = ops.floor((ops.cast(step, "float32") - self.first_step) / self.period) + 1
        return self.schedule(step) * self.factor ** ops.maximum(decay_count, 0.0)


class FusedAdamW(keras.optimizers.AdamW):
    """Compiles only the update with XLA, which fuses its many passes over the weights.

    For TensorFlow on a CPU, where the rest of the step is faster without XLA.
    """

    def build(self, weights: list[keras.Variable]) -> None:
        import tensorflow as tf

        super().build(weights)
        update = super().apply
        self._update = tf.function(lambda gradients: update(gradients, weights), jit_compile=True)

    def apply(self, grads: list[Tensor], trainable_variables: Any = None) -> None:
        # Dense, since XLA would recompile for each row count of a sparse gradient.
        self._update([x if x is None else ops.convert_to_tensor(x, sparse=False) for x in grads])


def create_schedule(config: TrainingConfig, steps_per_epoch: int) -> WarmupStableDecay | StepDecay:
    steps = steps_per_epoch * config.epochs
    warmup_steps = min(config.warmup_steps, steps // 10)
    if not config.epoch_decay:
        decay_steps = round(steps * config.decay_fraction)
        return WarmupStableDecay(config.learning_rate, steps, warmup_steps, decay_steps)
    first_step = round(config.epochs * (1 - config.decay_fraction)) * steps_per_epoch
    warmup = WarmupStableDecay(config.learning_rate, steps, warmup_steps, decay_steps=0)
    return StepDecay(warmup, config.epoch_decay, first_step, steps_per_epoch)


def create_optimizer(
    config: TrainingConfig,
    steps_per_epoch: int,
    weights: list[keras.Variable],
    is_replicated: bool = False,
) -> Any:
    common_options = {
        "learning_rate": create_schedule(config, steps_per_epoch),
        "weight_decay": config.weight_decay,
        "global_clipnorm": config.clip_norm or None,
    }
    if config.optimizer == "sgd":
        optimizer = keras.optimizers.SGD(**common_options)
    elif config.optimizer == "adamw":
        is_large = sum(math.prod(weight.shape) for weight in weights) >= MIN_FUSED_PARAMETERS
        is_fused = is_large and keras.backend.backend() == "tensorflow" and not has_gpu()
        is_fused = is_fused and not is_replicated
        optimizer = (FusedAdamW if is_fused else keras.optimizers.AdamW)(**common_options)
    else:
        optimizer = keras.optimizers.Muon(
            momentum=0.9,
            adam_lr_ratio=config.adam_rate_ratio,
            adam_beta_2=0.99,
            # Keras multiplies both decays by Muon's learning rate; this one needs AdamW's.
            adam_weight_decay=config.embedding_decay * config.adam_rate_ratio,
            **common_options,
        )
    optimizer.exclude_from_weight_decay(var_list=[w for w in weights if len(w.shape) < 2])
    optimizer.build(weights)
    return optimizer
