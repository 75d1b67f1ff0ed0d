"""Dynamic evaluation."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import check_positive
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.data.stream import TokenStream
from tf_nlm.metrics.perplexity import LogProbs, PerplexityScorer
from tf_nlm.ops.tensors import Tensor
from tf_nlm.tasks import LanguageModel

STATISTICS_BATCH_SIZE = 32
STATISTICS_LENGTH = 35
STATISTICS_STEPS = 40
DAMPING = 2.0
"""This multiple of the mean RMS gradient is added to each RMS gradient before dividing by it."""
MAX_GRADIENT_NORM_RATIO = 2.0
"""Gradients are clipped to this multiple of the typical norm; out-of-domain text could diverge."""
LEARNING_RATE_FACTORS = (0.5, 1.0, 2.0)


class DynamicEvaluation(PerplexityScorer):
    """Krause et al. (2018), "Dynamic Evaluation of Neural Sequence Models".

    A copy of the model alternates between scoring a segment and taking a gradient step on it. Each
    weight's update is divided by its root mean square (RMS) gradient on the training text, and each
    weight decays toward its trained value. Every call restarts from the trained values.

    Args:
        model: A neural language model. The copy and statistics take about five times its memory.
        train: Lines from the training distribution. A sample of 45,000 tokens is used.
        learning_rate: The step size. The defaults were tuned on `awd-lstm-ptb`.
        decay: The fraction of the distance to its trained value that a weight with the mean RMS
            gradient moves in each step.
        segment: The number of tokens scored between two steps.

    Raises:
        ValueError: If `model` has no trainable weights or has a `max_length`.
    """

    def __init__(
        self,
        model: LanguageModel,
        train: Iterable[str],
        learning_rate: float = 3e-5,
        decay: float = 0.003,
        segment: int = 10,
    ) -> None:
        check_positive(segment=segment)
        if not isinstance(model, LanguageModel) or not model.trainable_weights:
            raise ValueError("dynamic evaluation needs a language model with trainable weights")
        if model.network.max_length:
            raise ValueError(
                "dynamic evaluation needs a network that carries its state across windows. "
                f"Received: max_length={model.network.max_length}"
            )
        self.tokenizer = model.tokenizer
        self.learning_rate = learning_rate
        self.decay = decay
        self.segment = segment
        model_copy = type(model).from_config(model.get_config())
        model_copy.set_weights(model.get_weights())
        self._network = model_copy.network
        self._variables = [weight.value for weight in model_copy.trainable_weights]
        self._trained_values = [tf.identity(variable) for variable in self._variables]
        self._rms_gradients, batch_token_count = self._compute_rms_gradients(
            self.tokenizer.spool(train)
        )
        flat_rms = tf.concat([tf.reshape(rms, [-1]) for rms in self._rms_gradients], 0)
        self._mean_rms = tf.reduce_mean(flat_rms)
        self._max_norm = (
            MAX_GRADIENT_NORM_RATIO * tf.norm(flat_rms) * (batch_token_count / segment) ** 0.5
        )
        self._step = tf.function(self._score_and_update, autograph=False)

    def fit(self, lines: Iterable[str]) -> Self:
        """Multiplies `learning_rate` by 0.5, 1 or 2, whichever scores best on validation text.

        Args:
            lines: The validation text.

        Returns:
            This object.
        """
        stream = self.tokenizer.encode_stream(lines)
        candidates = [self.learning_rate * factor for factor in LEARNING_RATE_FACTORS]
        self.learning_rate = max(
            candidates,
            key=lambda learning_rate: self._compute_log_probs(stream, learning_rate).sum(),
        )
        return self

    def log_probs(self, stream: Ids) -> LogProbs:
        return self._compute_log_probs(stream, self.learning_rate)

    def _compute_log_probs(self, stream: Ids, learning_rate: float) -> LogProbs:
        for variable, value in zip(self._variables, self._trained_values, strict=True):
            variable.assign(value)
        state = self._network.initial_state(1)
        losses = []
        hyperparameters = tf.constant([learning_rate, self.decay], tf.float32)
        for inputs, labels in BpttBatches(stream, self.tokenizer.eos_id, 1, self.segment):
            segment_losses, state = self._step(inputs["ids"], labels, state, hyperparameters)
            losses.append(segment_losses.numpy()[0])
        return -np.concatenate(losses)[: len(stream)]

    def _compute_gradients(self, ids: Tensor, labels: Tensor, state: Sequence[Tensor]) -> Any:
        with tf.GradientTape() as tape:
            hidden, state = self._network(ids, state)
            losses = self._network.head.loss(labels, hidden, reduction="none")
            mean_loss = tf.reduce_mean(losses)
        gradients = tape.gradient(mean_loss, self._variables, unconnected_gradients="zero")
        return losses, state, gradients

    def _compute_rms_gradients(self, stream: TokenStream) -> tuple[list[Tensor], int]:
        """Returns each weight's RMS gradient, and the number of tokens in one batch."""
        batches = BpttBatches(
            stream, self.tokenizer.eos_id, STATISTICS_BATCH_SIZE, STATISTICS_LENGTH
        )
        batches = batches[:STATISTICS_STEPS]
        compute_gradients = tf.function(self._compute_gradients, autograph=False)
        state = self._network.initial_state(STATISTICS_BATCH_SIZE)
        sums = [tf.zeros_like(variable) for variable in self._variables]
        for inputs, labels in batches:
            _, state, gradients = compute_gradients(inputs["ids"], labels, state)
            sums = [total + gradient**2 for total, gradient in zip(sums, gradients, strict=True)]
        return [tf.sqrt(total / len(batches)) for total in sums], labels.size

    def _score_and_update(
        self, ids: Tensor, labels: Tensor, state: Sequence[Tensor], hyperparameters: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        losses, state, gradients = self._compute_gradients(ids, labels, state)
        learning_rate, decay = tf.unstack(hyperparameters)
        learning_rate *= tf.minimum(1.0, self._max_norm / tf.linalg.global_norm(gradients))
        for tensors in zip(
            self._variables, gradients, self._trained_values, self._rms_gradients, strict=True
        ):
            _update_variable(*tensors, self._mean_rms, learning_rate, decay)
        return losses, state


@functools.partial(tf.function, jit_compile=True, autograph=False)  # For one pass over memory.
def _update_variable(
    variable: Any, gradient: Tensor, trained_value: Tensor, rms: Tensor, *scalars: Tensor
) -> None:
    mean_rms, learning_rate, decay = scalars
    decay_update = tf.minimum(decay * rms / mean_rms, 1) * (trained_value - variable)
    variable.assign_add(decay_update - learning_rate * gradient / (rms + DAMPING * mean_rms))
