"""Reads an image's orientation from Exif or XMP metadata in a graph, as Pillow does."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.media.buffer import Buffer, get_first, get_status, is_one_of

ORIENTATION_TAG = 0x112
SHORT, LONG = 3, 4
ENTRY_SIZE = 12


def read_orientation(exif: Any, xmp: Any) -> tuple[Any, Any]:
    """Returns the orientation and a status. Exif takes precedence; either string may be empty."""
    tiff = Buffer(tf.strings.regex_replace(exif, r"^(Exif\x00\x00){1,2}", ""))
    is_big_endian = tiff.has_prefix(0, b"MM\0*")
    has_header = (is_big_endian | tiff.has_prefix(0, b"II*\0")) & (tiff.size >= 8)

    def read_integer(offset: Any, length: int) -> Any:
        return tiff.read_integer(offset, length, is_big_endian)

    # Only the first IFD applies: the next one describes the thumbnail.
    directory = read_integer(4, 4)
    entry_count = read_integer(directory, 2)
    is_complete = directory + 2 + ENTRY_SIZE * entry_count <= tiff.size
    entries = directory + 2 + ENTRY_SIZE * tf.range(tf.where(is_complete, entry_count, 0))
    entry = get_first(entries, read_integer(entries, 2) == ORIENTATION_TAG, tiff.size)
    has_entry = entry < tiff.size
    value_type, value_count = read_integer(entry + 2, 2), read_integer(entry + 4, 4)
    value = tf.where(value_type == SHORT, read_integer(entry + 8, 2), read_integer(entry + 8, 4))
    is_supported = is_one_of(value_type, SHORT, LONG) & (value_count == 1)
    status = get_status(
        (has_header | (tiff.size == 0), "damaged Exif metadata"),
        (is_supported | ~has_entry, "an Exif orientation of an unusual type"),
    )
    return tf.where(has_entry, value, _read_xmp_orientation(xmp)), status


def _read_xmp_orientation(xmp: Any) -> Any:
    pattern = r'^\C*?tiff:Orientation(?:="|>)([0-9])\C*$'
    has_orientation = tf.strings.regex_full_match(xmp, pattern)
    digit = tf.strings.regex_replace(tf.where(has_orientation, xmp, ""), pattern, r"\1")
    return tf.strings.to_number(tf.where(has_orientation, digit, "1"), tf.int64)


def apply_orientation(image: Any, orientation: Any) -> Any:
    """Transposes and flips `image`, `[height, width, 3]`, by its Exif `orientation`."""
    is_transposed = is_one_of(orientation, 5, 6, 7, 8)
    oriented = tf.cond(is_transposed, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    is_flipped = tf.stack([is_one_of(orientation, 3, 4, 7, 8), is_one_of(orientation, 2, 3, 6, 7)])
    axes = tf.where(is_flipped)[:, 0]
    return tf.cond(tf.size(axes) > 0, lambda: tf.reverse(oriented, axes), lambda: oriented)
