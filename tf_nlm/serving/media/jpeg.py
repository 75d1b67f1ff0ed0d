"""Checks and decodes a JPEG file in a graph."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.media.buffer import Buffer, get_first, get_last, get_status, is_one_of
from tf_nlm.serving.media.decoded_image import DecodedImage, check_pixel_count, try_decode_pixels
from tf_nlm.serving.status import STATUS_OK

MAX_SEGMENT_COUNT = 1024
START_OF_SCAN, END_OF_IMAGE = 0xDA, 0xD9
APP1, APP14 = 0xE1, 0xEE
HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
"""Baseline, extended and progressive."""
MARKERS_WITHOUT_LENGTH = (0x01, *range(0xD0, 0xDA))
EXIF_PREFIX, XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"


def decode_jpeg(file: Buffer) -> DecodedImage:
    is_jpeg = file.has_prefix(0, b"\xff\xd8\xff")
    # Decoders skip fill bytes (0xFF) and stray bytes before a marker.
    markers = tf.where(file.codes[: tf.where(is_jpeg, file.size - 1, 0)] == 0xFF)[:, 0]
    marker_types = tf.gather(file.codes, markers + 1)
    markers = tf.gather(markers, tf.where((marker_types != 0) & (marker_types != 0xFF))[:, 0])
    markers = tf.concat([markers, [file.size]], 0)

    def get_next_marker(offset: Any) -> Any:
        has_length = ~is_one_of(file.read_integer(offset + 1, 1), *MARKERS_WITHOUT_LENGTH)
        end = offset + 2 + tf.where(has_length, file.read_integer(offset + 2, 2, True), 0)
        return markers[tf.searchsorted(markers, [tf.minimum(end, file.size)])[0]]

    segments = file.find_records(
        markers[0],
        lambda offset: file.read_integer(offset + 1, 1) == START_OF_SCAN,
        get_next_marker,
        MAX_SEGMENT_COUNT,
    )
    types = file.read_integer(segments + 1, 1)

    def is_application_segment(marker_type: int, prefix: bytes) -> Any:
        return (types == marker_type) & file.has_prefix(segments + 4, prefix)

    def read_content(offset: Any, prefix: bytes) -> Any:
        length = file.read_integer(offset + 2, 2, True) - 2 - len(prefix)
        return file.read_string(offset + 4 + len(prefix), length)

    frame = get_first(segments, is_one_of(types, *HUFFMAN_FRAMES), file.size)
    bit_depth, height, width, channel_count = (
        file.read_integer(frame + offset, length, True)
        for offset, length in [(4, 1), (5, 2), (7, 2), (9, 1)]
    )
    has_scan = types[-1] == START_OF_SCAN
    is_end = tf.gather(file.codes, markers[:-1] + 1) == END_OF_IMAGE
    # Without this segment, TensorFlow inverts the CMYK channels and Pillow does not.
    has_adobe_segment = tf.reduce_any(is_application_segment(APP14, b"Adobe"))
    status = get_status(
        (is_jpeg, "not a JPEG or PNG file"),
        (
            has_scan | (tf.size(segments) < MAX_SEGMENT_COUNT),
            f"more than {MAX_SEGMENT_COUNT} segments",
        ),
        (has_scan & tf.reduce_any(is_end & (markers[:-1] > segments[-1])), "truncated"),
        (bit_depth == 8, "not an 8-bit baseline or progressive JPEG file"),
        (has_adobe_segment | (channel_count != 4), "CMYK without an Adobe segment"),
        check_pixel_count(height, width),
    )
    pixels = try_decode_pixels(
        lambda data: tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE"),
        tf.where(status == STATUS_OK, file.data, ""),
    )
    exif_parts = tf.map_fn(
        lambda offset: read_content(offset, EXIF_PREFIX),
        tf.gather(segments, tf.where(is_application_segment(APP1, EXIF_PREFIX))[:, 0]),
        fn_output_signature=tf.TensorSpec([], tf.string),
    )
    xmp_offset = get_last(segments, is_application_segment(APP1, XMP_PREFIX), file.size)
    xmp = read_content(xmp_offset, XMP_PREFIX)
    return DecodedImage(pixels, tf.strings.reduce_join(exif_parts), xmp, status)
