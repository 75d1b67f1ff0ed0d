"""The `status` output, by which an invalid row fails without failing its batch."""

from typing import Any

import tensorflow as tf

STATUS_OK, NOT_UTF8, NOT_A_NUMBER = "ok", "not valid UTF-8", "the result is not a number"


Outputs = dict[str, Any]


def enforce_max_length(ids: Any, status: Any, max_tokens: float) -> tuple[Any, Any]:
    """Empties the rows of more than `max_tokens` tokens, and sets their status."""
    if max_tokens == float("inf"):
        return ids, status
    fits = ids.row_lengths() <= int(max_tokens)
    status = tf.where(fits, status, f"longer than {int(max_tokens)} tokens")
    return clear_invalid_rows(ids, fits), status


def clear_invalid_rows(rows: Any, is_valid: Any) -> Any:
    return tf.ragged.boolean_mask(rows, rows.with_values(tf.gather(is_valid, rows.value_rowids())))


def attach_status(status: Any, **outputs: Any) -> Outputs:
    """Adds `status` to `outputs`, and zeroes the invalid rows, since JSON has no NaN.

    Args:
        status: A string for each row, `"ok"` if the row is valid.
        outputs: Tensors whose first axis is the batch. A row with a NaN becomes invalid.

    Returns:
        The outputs of a signature, by name.
    """
    for values in outputs.values():
        if values.dtype.is_floating:
            has_nan = tf.reduce_any(tf.math.is_nan(values), list(range(1, len(values.shape))))
            status = tf.where(has_nan & (status == STATUS_OK), NOT_A_NUMBER, status)

    def zero_invalid_rows(values: Any) -> Any:
        if values.dtype.is_floating:  # JSON has no infinity either, e.g. for a suppressed token.
            values = tf.clip_by_value(values, values.dtype.min, values.dtype.max)
        is_ok = tf.reshape(status == STATUS_OK, [-1, *[1] * (len(values.shape) - 1)])
        return tf.where(is_ok, values, tf.zeros_like(values))

    return {"status": status, **{name: zero_invalid_rows(x) for name, x in outputs.items()}}
