"""The LSTM loop as TensorFlow's built-in op, for exports. XLA and TF Lite do not have it."""

from collections.abc import Sequence

import tensorflow as tf

from tf_nlm.ops.tensors import Tensor


def block_lstm(
    inputs: Tensor, weights: Sequence[Tensor], state: Sequence[Tensor], mask: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Runs `BlockLSTMV2`. `weights` are the input kernel, the recurrent kernel and the bias."""
    if mask is not None:  # The op takes no mask, so each row's unmasked steps move to its start.
        step_counts = tf.cumsum(tf.cast(mask, tf.int32), axis=1)
        order = tf.math.top_k(tf.cast(mask, tf.int32), tf.shape(mask)[1]).indices
        inputs = tf.gather(inputs, order, batch_dims=1)
    no_peephole = tf.zeros(state[0].shape[-1:])
    outputs = tf.raw_ops.BlockLSTMV2(
        seq_len_max=tf.shape(inputs, tf.int64)[1],
        x=tf.transpose(inputs, [1, 0, 2]),
        h_prev=state[0],
        cs_prev=state[1],
        w=tf.concat(weights[:2], 0),
        b=weights[2],
        **dict.fromkeys(("wci", "wcf", "wco"), no_peephole),
    )
    sequences = [tf.transpose(x, [1, 0, 2]) for x in (outputs.h, outputs.cs)]
    if mask is not None:
        with_initial = (
            tf.concat([initial[:, None], x], 1) for initial, x in zip(state, sequences, strict=True)
        )
        sequences = [tf.gather(x, step_counts, batch_dims=1) for x in with_initial]
    final_state = [
        tf.ensure_shape(x[:, -1], y.shape) for x, y in zip(sequences, state, strict=True)
    ]
    return sequences[0], final_state
