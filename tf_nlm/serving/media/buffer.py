"""Bounds-checked access to bytes in a graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_nlm.serving.status import STATUS_OK

MAX_FILE_BYTES = 2**25

Check = tuple[Any, Any]
"""A condition that a valid file meets, and the status of a file that does not."""


class Buffer:
    """A scalar string. Offsets are int64 tensors of any shape; bytes past the end read as zero."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.codes = tf.reshape(tf.io.decode_raw(data, tf.uint8), [-1])
        self.size = tf.size(self.codes, tf.int64)
        self._padded_codes = tf.concat([self.codes, tf.zeros([1], tf.uint8)], 0)

    def read_string(self, offset: Any, length: Any) -> Any:
        """Returns up to `length` bytes from `offset`, which must be a scalar."""
        length = tf.maximum(tf.cast(length, tf.int64), 0)
        return tf.strings.substr(self.data, tf.minimum(self.size, offset), length)

    def read_integer(self, offset: Any, length: int, is_big_endian: Any = False) -> Any:
        weights = tf.constant([256**index for index in range(length)], tf.int64)
        if isinstance(is_big_endian, bool):
            weights = weights[::-1] if is_big_endian else weights
        else:
            weights = tf.where(is_big_endian, weights[::-1], weights)
        return tf.reduce_sum(tf.cast(self._gather(offset, length), tf.int64) * weights, -1)

    def has_prefix(self, offset: Any, prefix: bytes) -> Any:
        return tf.reduce_all(self._gather(offset, len(prefix)) == list(prefix), -1)

    def find_records(
        self,
        start: Any,
        is_last: Callable[[Any], Any],
        get_next_offset: Callable[[Any], Any],
        max_count: int,
    ) -> Any:
        """Returns the offsets of consecutive records: at least one, and at most `max_count`."""

        def append_next(index: Any, offset: Any, offsets: Any) -> tuple[Any, Any, Any]:
            offset = get_next_offset(offset)
            return index + 1, offset, offsets.write(index, offset)

        start = tf.cast(start, tf.int64)
        offsets = tf.TensorArray(tf.int64, 1, dynamic_size=True, element_shape=[])
        *_, offsets = tf.while_loop(
            lambda index, offset, _: (index < max_count) & (offset < self.size) & ~is_last(offset),
            append_next,
            (tf.constant(1), start, offsets.write(0, start)),
        )
        return offsets.stack()

    def _gather(self, offset: Any, length: int) -> Any:
        indices = tf.expand_dims(tf.cast(offset, tf.int64), -1) + list(range(length))
        return tf.gather(self._padded_codes, tf.minimum(indices, self.size))


def open_buffer(data: Any) -> tuple[Buffer, Check]:
    """Returns a buffer and its size check. Above `MAX_FILE_BYTES`, the buffer is empty."""
    is_within_limit = tf.strings.length(data) <= MAX_FILE_BYTES
    return Buffer(tf.where(is_within_limit, data, "")), (
        is_within_limit,
        f"larger than {MAX_FILE_BYTES} bytes",
    )


def get_status(*checks: Check) -> Any:
    """Returns the status of the first check that fails, or `STATUS_OK`."""
    status = tf.constant(STATUS_OK)
    for condition, message in reversed(checks):
        status = tf.where(condition, status, message)
    return status


def require_ok(status: Any) -> Check:
    return status == STATUS_OK, status


def get_first(values: Any, mask: Any, default: Any) -> Any:
    """Returns the first element of `values` where `mask` is true, or `default`."""
    return tf.concat([tf.gather(values, tf.where(mask)[:, 0]), [default]], 0)[0]


def get_last(values: Any, mask: Any, default: Any) -> Any:
    return get_first(values[::-1], mask[::-1], default)


def is_one_of(value: Any, *candidates: Any) -> Any:
    return tf.reduce_any(tf.expand_dims(value, -1) == tf.cast(candidates, value.dtype), -1)


def try_decode(decode: Callable[[Any], Any], data: Any, default: Any) -> Any:
    """Returns `default` if `decode` fails. Only a dataset can catch an op's error in a graph."""
    decode = tf.autograph.experimental.do_not_convert(decode)
    results = tf.data.Dataset.from_tensors(data).map(decode).ignore_errors()
    return results.concatenate(tf.data.Dataset.from_tensors(default)).take(1).get_single_element()
