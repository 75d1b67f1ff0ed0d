"""Connectionist temporal classification (Graves et al. 2006).

At each step a network outputs a token or the blank. Decoding merges consecutive repeats and then
removes the blanks, so a repeated token needs a blank between its occurrences.
"""

from collections.abc import Sequence
from itertools import pairwise

from keras import ops

from tf_nlm.ops import dispatch
from tf_nlm.ops.tensors import Tensor

SUPPRESSED_LOGIT = -1e9


def count_min_steps(ids: Sequence[int]) -> int:
    """Returns the minimum number of steps in an alignment of `ids`.

    >>> count_min_steps(b"hello")
    6
    """
    return len(ids) + sum(first == second for first, second in pairwise(ids))


def compute_ctc_losses(
    labels: Tensor, logits: Tensor, padding_mask: Tensor, blank_id: int
) -> Tensor:
    """Returns the negative log-likelihoods `[batch]`. `labels` is negative on padding."""
    if dispatch.can_use_cpu_kernel(logits):
        # The kernel rejects an empty batch, which a replica may receive.
        return ops.cond(
            ops.shape(labels)[0] > 0,
            lambda: _compute_sparse_ctc_losses(labels, logits, padding_mask, blank_id),
            lambda: ops.sum(logits, axis=(1, 2)),
        )
    is_label = labels >= 0
    labels = ops.where(is_label, labels, blank_id)
    return ops.ctc_loss(
        labels, logits, _compute_lengths(is_label), _compute_lengths(padding_mask), blank_id
    )


def decode_ctc(
    logits: Tensor,
    padding_mask: Tensor,
    blank_id: int,
    num_beams: int = 1,
    suppressed_ids: Sequence[int] = (),
) -> Tensor:
    """Returns each row's tokens in order, `[batch, steps]`, with -1 at positions without a token.

    With `num_beams=1` it takes the most probable alignment. Beam search sums the probabilities of
    the alignments of each hypothesis.
    """
    for token_id in suppressed_ids:  # Finite, or the beam search would give NaN.
        logits = ops.where(ops.arange(logits.shape[-1]) == token_id, SUPPRESSED_LOGIT, logits)
    if num_beams > 1:
        tokens, _ = ops.ctc_decode(
            logits, _compute_lengths(padding_mask), "beam_search", num_beams, mask_index=blank_id
        )
        return ops.cast(tokens[0], "int32")
    best_ids = ops.where(padding_mask, ops.argmax(logits, axis=-1), blank_id)
    previous_ids = ops.pad(best_ids, [(0, 0), (1, 0)], constant_values=blank_id)[:, :-1]
    return ops.where(ops.logical_and(best_ids != blank_id, best_ids != previous_ids), best_ids, -1)


def _compute_sparse_ctc_losses(
    labels: Tensor, logits: Tensor, padding_mask: Tensor, blank_id: int
) -> Tensor:
    """Uses sparse labels for TensorFlow's kernel; Keras's dense path is quadratic in the steps."""
    import tensorflow as tf

    # The kernel rejects an empty target: such a row gets a dummy label and the all-blank loss.
    is_empty = labels[:, 0] < 0
    is_first = tf.range(tf.shape(labels)[1]) == 0
    padded_labels = tf.where(labels < 0, int(blank_id == 0), tf.cast(labels, "int32"))
    sparse_labels = tf.ragged.boolean_mask(padded_labels, (labels >= 0) | is_first).to_sparse()
    losses = tf.nn.ctc_loss(
        sparse_labels, logits, None, _compute_lengths(padding_mask), False, None, blank_id
    )
    blank_log_probs = tf.where(padding_mask, tf.nn.log_softmax(logits)[..., blank_id], 0)
    return tf.where(is_empty, -tf.reduce_sum(blank_log_probs, 1), losses)


def _compute_lengths(mask: Tensor) -> Tensor:
    return ops.sum(ops.cast(mask, "int32"), axis=1)
