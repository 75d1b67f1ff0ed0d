"""A state that holds the last positions of a sequence."""

from keras import ops

from tf_nlm.ops.tensors import Tensor

NO_TOKEN = -1
"""In a history of ids, marks the positions before the start of the text."""


def update_sliding_state(
    history: Tensor, new: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the concatenation of `history` and `new` along axis 1, and the next history.

    `mask [batch, time]` is false on trailing padding, which is excluded from the next history.

    >>> history, new, mask = ops.array([[1, 2]]), ops.array([[3, 0]]), ops.array([[1, 0]])
    >>> _, history = update_sliding_state(history, new, mask)
    >>> history.numpy().tolist()
    [[2, 3]]
    """
    size = history.shape[1]
    joined = ops.concatenate([history, ops.cast(new, history.dtype)], axis=1)
    if mask is None:
        next_history = joined[:, ops.shape(new)[1] :]
    else:
        batch, length, *feature_shape = ops.shape(joined)
        start_offsets = ops.arange(batch) * length + ops.sum(ops.cast(mask, "int32"), axis=1)
        indices = start_offsets[:, None] + ops.arange(size)
        next_history = ops.take(ops.reshape(joined, (-1, *feature_shape)), indices, 0)
    return joined, ops.reshape(next_history, ops.shape(history))  # Loops need its static shape.
