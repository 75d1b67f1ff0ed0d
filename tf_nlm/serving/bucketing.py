"""Runs a batch in buckets of similar length, so that one long row does not pad all the others."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_nlm.data.batches import fits_bucket

BUCKET_TOKENS = 512


def map_length_buckets(
    function: Callable[[Any], Any],
    lengths: Any,
    max_rows: int = BUCKET_TOKENS,
    max_tokens: int = BUCKET_TOKENS,
) -> Any:
    """Calls `function` on the row indices of each bucket, and returns its results in row order.

    Args:
        function: Returns a structure of tensors with one row for each index and no time axis.
        lengths: The length of each row.
        max_rows, max_tokens: The limits of a bucket.
    """
    indices, results = concat_length_buckets(
        lambda indices: (indices, function(indices)), lengths, max_rows, max_tokens
    )
    return restore_order(indices, results)


def restore_order(indices: Any, results: Any) -> Any:
    """Moves row `i` of each tensor in `results` to row `indices[i]`."""
    inverse = tf.math.invert_permutation(indices)
    return tf.nest.map_structure(lambda values: tf.gather(values, inverse), results)


def concat_length_buckets(
    function: Callable[[Any], Any],
    lengths: Any,
    max_rows: int = BUCKET_TOKENS,
    max_tokens: int = BUCKET_TOKENS,
) -> Any:
    """Like `map_length_buckets`, but results have any row count and stay in bucket order."""
    order = tf.argsort(lengths, direction="DESCENDING")
    sorted_lengths = tf.gather(lengths, order)

    def append_boundary(boundaries: Any) -> list[Any]:
        fits = fits_bucket(
            sorted_lengths[boundaries[-1] : boundaries[-1] + max_rows], max_tokens, tf
        )
        end = boundaries[-1] + tf.maximum(tf.reduce_sum(tf.cast(fits, tf.int32)), 1)
        return [tf.concat([boundaries, [end]], 0)]

    # An empty batch is one empty bucket.
    (boundaries,) = tf.while_loop(
        lambda boundaries: (tf.size(boundaries) == 1) | (boundaries[-1] < tf.size(order)),
        append_boundary,
        [tf.zeros([1], tf.int32)],
        [tf.TensorShape([None])],
    )
    bucket_count = tf.size(boundaries) - 1
    concrete_function = tf.function(function, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.int32)
    )
    arrays = tf.nest.map_structure(
        lambda x: tf.TensorArray(
            x.dtype, bucket_count, infer_shape=False, element_shape=[None, *x.shape[1:]]
        ),
        concrete_function.structured_outputs,
    )

    def run_bucket(bucket: Any, arrays: Any) -> tuple[Any, Any]:
        results = concrete_function(order[boundaries[bucket] : boundaries[bucket + 1]])
        return bucket + 1, tf.nest.map_structure(lambda a, x: a.write(bucket, x), arrays, results)

    _, arrays = tf.while_loop(
        lambda bucket, _: bucket < bucket_count, run_bucket, (0, arrays), parallel_iterations=2
    )
    return tf.nest.map_structure(lambda array: array.concat(), arrays)


def pad_rows(values: Any, starts: Any, lengths: Any) -> tuple[Any, Any]:
    """Returns the slices of `values` at `starts` as one padded batch, and its padding mask.

    The batch is at least one step long, as a recurrent loop needs. Its padding is arbitrary.
    """
    positions = tf.range(tf.reduce_max(tf.concat([lengths, [1]], 0)))
    padding_mask = positions < lengths[:, None]
    return tf.gather(values, tf.where(padding_mask, starts[:, None] + positions, 0)), padding_mask
