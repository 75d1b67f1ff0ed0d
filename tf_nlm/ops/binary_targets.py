"""The word2vec objective, shared by the Keras heads and the portable training step."""

from keras import ops

from tf_nlm.ops.tensors import Tensor

NO_TARGET = -1


def compute_binary_target_losses(
    hidden: Tensor, output_rows: Tensor, binary_targets: Tensor
) -> Tensor:
    """Returns the logistic loss of each hidden vector, summed over its binary targets.

    Args:
        hidden: `[..., width]`.
        output_rows: `[..., count, width]`, the output embedding of each target.
        binary_targets: `[..., count]`, each `2 * output row + label`, or `NO_TARGET` for padding.
    """
    scores = ops.sum(hidden[..., None, :] * output_rows, axis=-1)
    losses = ops.softplus(ops.where(binary_targets % 2 == 1, -scores, scores))
    return ops.sum(ops.where(binary_targets == NO_TARGET, 0, losses), axis=-1)
