"""Decodes a JPEG or PNG file in a graph, to the pixels of `tf_nlm.data.media.read_image`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_nlm.serving.media.buffer import get_status, open_buffer, require_ok
from tf_nlm.serving.media.jpeg import decode_jpeg
from tf_nlm.serving.media.orientation import apply_orientation, read_orientation
from tf_nlm.serving.media.png import decode_png
from tf_nlm.serving.status import STATUS_OK


def read_image(data: Any, resized: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Decodes a JPEG or PNG file, and applies its orientation.

    Args:
        data: The file's bytes, as a scalar string.
        resized: A function that resizes uint8 pixels `[height, width, 3]`.

    Returns:
        The result of `resized`, and the status. An invalid file gives a black image.
    """
    file, size_check = open_buffer(data)
    is_png = file.has_prefix(0, b"\x89PNG\r\n\x1a\n")
    image = tf.cond(is_png, lambda: decode_png(file), lambda: decode_jpeg(file))
    orientation, orientation_status = read_orientation(image.exif, image.xmp)
    status = get_status(
        size_check,
        require_ok(image.status),
        (tf.size(image.pixels) > 0, "damaged"),
        require_ok(orientation_status),
    )
    pixels = tf.cond(
        status == STATUS_OK,
        lambda: apply_orientation(image.pixels, orientation),
        lambda: tf.zeros([1, 1, 3], tf.uint8),
    )
    return resized(tf.ensure_shape(pixels, [None, None, 3])), status
