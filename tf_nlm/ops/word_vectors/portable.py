"""The word2vec and GloVe steps in built-in ops. With batches of one they equal the kernels."""

from typing import Any

import tensorflow as tf

from tf_nlm.ops.binary_targets import NO_TARGET, compute_binary_target_losses
from tf_nlm.ops.tensors import Tensor

PORTABLE_BATCH_SIZE = 512
MAX_UPDATES_PER_ROW = 8
"""A row with more updates in a batch gets this many times their mean: the sum would overshoot."""


def create_word2vec_step(
    input_embeddings: tf.Variable, output_embeddings: tf.Variable, is_cbow: bool
) -> Any:
    def train_batch(indices: Tensor, word_ids: Tensor, *columns: Tensor) -> None:
        starts, ends, binary_targets, learning_rates = (
            tf.gather(column, indices) for column in columns
        )
        positions = tf.ragged.range(starts, ends)
        is_context = positions.values != tf.gather(indices, positions.value_rowids())
        context_ids = tf.gather(word_ids, positions.values[is_context])  # Of all windows.
        example_ids = positions.value_rowids()[is_context]
        hidden = tf.gather(input_embeddings, context_ids)
        hidden_indices = tf.range(tf.size(context_ids))
        if is_cbow:
            example_ids, hidden_indices = tf.unique(example_ids)
            hidden = tf.math.segment_mean(hidden, hidden_indices)
        row_ids = tf.maximum(binary_targets, 0) // 2
        output_rows = tf.gather(output_embeddings, row_ids)  # [batch, targets, width]
        with tf.GradientTape() as tape:
            tape.watch([hidden, output_rows])
            losses = compute_binary_target_losses(
                hidden, tf.gather(output_rows, example_ids), tf.gather(binary_targets, example_ids)
            )
            objective = -losses * tf.gather(learning_rates, example_ids)
        grad_hidden, grad_rows = map(
            tf.convert_to_tensor, tape.gradient(objective, [hidden, output_rows])
        )
        is_target = binary_targets != NO_TARGET
        # As in the original program, each averaged context word gets the full update.
        _add_damped_updates(input_embeddings, context_ids, tf.gather(grad_hidden, hidden_indices))
        _add_damped_updates(output_embeddings, binary_targets[is_target] // 2, grad_rows[is_target])

    @tf.function(reduce_retracing=True)
    def run_batches(word_ids: Tensor, *columns: Tensor) -> None:
        for start in tf.range(0, tf.size(word_ids), PORTABLE_BATCH_SIZE):
            end = tf.minimum(start + PORTABLE_BATCH_SIZE, tf.size(word_ids))
            train_batch(tf.range(start, end), word_ids, *columns)

    return run_batches


def _add_damped_updates(embeddings: tf.Variable, row_ids: Tensor, updates: Tensor) -> None:
    _, unique_indices, counts = tf.unique_with_counts(row_ids)
    scales = tf.minimum(1.0, MAX_UPDATES_PER_ROW / tf.cast(counts, tf.float32))
    embeddings.scatter_add(
        tf.IndexedSlices(updates * tf.gather(scales, unique_indices)[:, None], row_ids)
    )


def create_glove_step(
    embeddings: tf.Variable, bias_and_accumulator: tf.Variable, learning_rate: float
) -> Any:
    def train_batch(cooccurrences: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        rows = tf.gather(embeddings, cooccurrences)  # [batch, 2, width]
        biases = tf.gather(bias_and_accumulator, cooccurrences)[..., 0]
        errors = tf.reduce_sum(rows[:, 0] * rows[:, 1], 1) + tf.reduce_sum(biases, 1) - targets
        grad_errors = (weights * errors)[:, None]
        paired_rows = tf.stack([rows[:, 1], rows[:, 0]], 1)
        squared_gradients = (
            grad_errors**2 * (tf.reduce_sum(paired_rows**2, 2) + 1) / embeddings.shape[1]
        )
        bias_and_accumulator.scatter_add(
            tf.IndexedSlices(squared_gradients[..., None] * [0.0, 1.0], cooccurrences)
        )
        accumulators = tf.gather(bias_and_accumulator, cooccurrences)[..., 1]
        updates = (learning_rate * grad_errors * tf.math.rsqrt(accumulators))[..., None]
        bias_and_accumulator.scatter_sub(tf.IndexedSlices(updates * [1.0, 0.0], cooccurrences))
        embeddings.scatter_sub(tf.IndexedSlices(updates * paired_rows, cooccurrences))
        return weights * errors**2

    @tf.function(reduce_retracing=True)
    def run_batches(*columns: Tensor) -> Tensor:
        losses = tf.TensorArray(tf.float32, 0, True, infer_shape=False, element_shape=[None])
        for start in tf.range(0, tf.size(columns[1]), PORTABLE_BATCH_SIZE):
            batch = [column[start : start + PORTABLE_BATCH_SIZE] for column in columns]
            losses = losses.write(start // PORTABLE_BATCH_SIZE, train_batch(*batch))
        return losses.concat()

    return run_batches
