"""Operations on the code points of all texts of a batch, concatenated into one vector.

The tables are constants, not resources, so that any traced function can use them untracked.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def decode_texts(texts: Any) -> tuple[Any, Any]:
    """Returns the code points of a vector of strings, and the row id of each."""
    codes = tf.strings.unicode_decode(texts, "UTF-8")
    return codes.values, codes.value_rowids()


def encode_texts(codes: Any, row_ids: Any, texts: Any) -> Any:
    """The inverse of `decode_texts`, with as many rows as `texts`."""
    return tf.strings.unicode_encode(group_by_row(codes, row_ids, texts), "UTF-8")


def look_up(table: Mapping[int, int], keys: Any, default: int) -> Any:
    """Returns the int32 value of each key of a vector, by binary search."""
    sorted_keys = sorted(table)
    key_tensor = tf.constant([*sorted_keys, keys.dtype.max], keys.dtype)
    values = tf.constant([*(table[key] for key in sorted_keys), default], tf.int32)
    indices = tf.searchsorted(key_tensor, keys)
    return tf.where(tf.gather(key_tensor, indices) == keys, tf.gather(values, indices), default)


def replace_codes(replacements: Mapping[str, str], codes: Any) -> tuple[Any, Any]:
    """Replaces characters by non-empty strings.

    Returns:
        The new code points, and for each the index in `codes` of its source.
    """
    strings = ["\0", *replacements.values()]  # Row 0 stands for an unchanged character.
    width = max(map(len, strings))
    table = tf.constant([[*map(ord, x), *[-1] * (width - len(x))] for x in strings])
    table_rows = look_up({ord(x): row for row, x in enumerate(replacements, 1)}, codes, 0)
    padded = tf.gather(table, table_rows)
    sources = tf.where(padded >= 0)[:, 0]
    is_replaced = tf.gather(table_rows, sources) > 0
    return tf.where(is_replaced, padded[padded >= 0], tf.gather(codes, sources)), sources


def replace_characters(replacements: Mapping[str, str], texts: Any) -> Any:
    """`replace_codes` on a vector of strings."""
    codes, row_ids = decode_texts(texts)
    codes, sources = replace_codes(replacements, codes)
    return encode_texts(codes, tf.gather(row_ids, sources), texts)


def group_by_row(values: Any, row_ids: Any, texts: Any) -> Any:
    """Returns `values` as a ragged tensor with one row for each of `texts`."""
    row_count = tf.size(texts, tf.int64)
    return tf.RaggedTensor.from_value_rowids(
        values, tf.cast(row_ids, tf.int64), row_count, validate=False
    )


def shift_right(values: Any, fill_value: Any) -> Any:
    """Shifts `values` right by one index, and inserts `fill_value` at index 0."""
    return tf.concat([tf.constant([fill_value], values.dtype), values], 0)[:-1]


def get_segment_ids(is_start: Any) -> Any:
    """Returns the segment index of each element. A segment starts wherever `is_start` is true."""
    return tf.cumsum(tf.cast(is_start, tf.int32)) - 1
