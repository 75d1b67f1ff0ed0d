"""The result of the JPEG and PNG decoders."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_nlm.data.media import MAX_PIXELS
from tf_nlm.serving.media.buffer import Check, try_decode


class DecodedImage(NamedTuple):
    pixels: Any
    """uint8 `[height, width, 3]`; empty if the decoder failed."""
    exif: Any
    xmp: Any
    status: Any


def check_pixel_count(height: Any, width: Any) -> Check:
    pixel_count = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)
    return pixel_count <= MAX_PIXELS, f"more than {MAX_PIXELS} pixels"


def try_decode_pixels(decode: Callable[[Any], Any], data: Any) -> Any:
    return try_decode(decode, data, tf.zeros([0, 0, 3], tf.uint8))
