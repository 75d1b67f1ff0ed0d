"""Checks and decodes a PNG file in a graph, with any transparency composited on white."""

from typing import Any

import tensorflow as tf

from tf_nlm.serving.media.buffer import (
    Buffer,
    get_first,
    get_last,
    get_status,
    is_one_of,
    require_ok,
    try_decode,
)
from tf_nlm.serving.media.decoded_image import DecodedImage, check_pixel_count, try_decode_pixels
from tf_nlm.serving.status import STATUS_OK

MAX_CHUNK_COUNT = 16_384
MAX_COMPRESSED_TEXT_BYTES = 2**17
"""zlib expands data up to 1,032 times, and the op that runs it has no limit."""
GRAY, RGB, PALETTE, GRAY_ALPHA, RGB_ALPHA = 0, 2, 3, 4, 6
CHUNK_HEADER_SIZE = 8


def decode_png(file: Buffer) -> DecodedImage:
    chunks = file.find_records(
        8,
        lambda offset: file.has_prefix(offset + 4, b"IEND"),
        lambda offset: offset + CHUNK_HEADER_SIZE + file.read_integer(offset, 4, True) + 4,
        MAX_CHUNK_COUNT,
    )
    palette, transparency, first_data, second_frame, end = (
        get_first(chunks, file.has_prefix(chunks + 4, chunk_type), file.size)
        for chunk_type in (b"PLTE", b"tRNS", b"IDAT", b"fdAT", b"IEND")
    )
    width, height = file.read_integer(16, 4, True), file.read_integer(20, 4, True)
    bit_depth, color_type = file.read_integer(24, 1), file.read_integer(25, 1)
    has_alpha = is_one_of(color_type, GRAY_ALPHA, RGB_ALPHA)
    has_transparency = (transparency < file.size) & ~has_alpha
    transparency_size = file.read_integer(transparency, 4, True)
    # libpng ignores an invalid chunk that Pillow applies.
    is_valid_transparency = (transparency < first_data) & tf.where(
        color_type == PALETTE,
        (palette < transparency)
        & (transparency_size > 0)
        & (transparency_size <= file.read_integer(palette, 4, True) // 3),
        transparency_size == tf.cast(tf.where(color_type == RGB, 6, 2), tf.int64),
    )
    # Pillow reads the chunks of an animation only up to its second frame.
    exif, xmp, metadata_status = _read_metadata(file, tf.minimum(chunks, second_frame))
    has_end = end < file.size
    status = get_status(
        (has_end | (tf.size(chunks) < MAX_CHUNK_COUNT), f"more than {MAX_CHUNK_COUNT} chunks"),
        (has_end, "truncated"),
        (file.has_prefix(12, b"IHDR") & (is_valid_transparency | ~has_transparency), "damaged"),
        check_pixel_count(height, width),
        require_ok(metadata_status),
    )
    channel_offsets = tf.where(color_type == RGB, tf.constant([0, 2, 4], tf.int64), 0)
    color_key = file.read_integer(transparency + CHUNK_HEADER_SIZE + channel_offsets, 2, True)

    def decode(data: Any) -> Any:
        uses_alpha = has_alpha | (has_transparency & (color_type == PALETTE))
        return tf.case(
            [
                (uses_alpha, lambda: _composite_on_white(tf.io.decode_png(data, 4))),
                (has_transparency, lambda: _decode_with_color_key(data, color_key, bit_depth)),
            ],
            lambda: tf.io.decode_png(data, 3),
        )

    pixels = try_decode_pixels(decode, tf.where(status == STATUS_OK, file.data, ""))
    return DecodedImage(pixels, exif, xmp, status)


def _composite_on_white(rgba: Any) -> Any:
    rgba = tf.cast(rgba, tf.uint16)
    return tf.cast(255 - ((255 - rgba[..., :3]) * rgba[..., 3:] + 127) // 255, tf.uint8)


def _decode_with_color_key(data: Any, color_key: Any, bit_depth: Any) -> Any:
    """TensorFlow ignores the transparent color of a gray or RGB file."""
    pixels = tf.io.decode_png(data, 3, tf.uint16)  # Scaled to the range of uint16.
    max_value = 2**bit_depth - 1
    scaled_key = tf.minimum(color_key, max_value) * (0xFFFF // max_value)
    is_transparent = tf.reduce_all(pixels == tf.cast(scaled_key, tf.uint16), -1, keepdims=True)
    # Pillow clamps an out-of-range key to the maximum, which is white, or matches nothing.
    is_transparent &= tf.reduce_all(color_key <= max_value)
    return tf.where(is_transparent, tf.constant(255, tf.uint8), tf.cast(pixels // 256, tf.uint8))


def _read_metadata(file: Buffer, chunks: Any) -> tuple[Any, Any, Any]:
    """Returns the Exif bytes, the XMP text and a status."""

    def find_text(keyword: bytes) -> Any:
        is_text = [file.has_prefix(chunks + 4, x) for x in (b"tEXt", b"zTXt", b"iTXt")]
        has_keyword = file.has_prefix(chunks + CHUNK_HEADER_SIZE, keyword + b"\0")
        return get_last(chunks, tf.reduce_any(is_text, 0) & has_keyword, file.size)

    is_binary_exif = file.has_prefix(chunks + 4, b"eXIf") | file.has_prefix(
        chunks + 4, b"tEXtexif\0"
    )
    exif_offset = get_last(chunks, is_binary_exif, file.size)
    has_binary_exif = exif_offset < file.size
    # ImageMagick and GIMP write Exif as hexadecimal text.
    exif_offset = tf.where(has_binary_exif, exif_offset, find_text(b"Raw profile type exif"))
    exif, exif_status = _read_chunk_value(file, exif_offset)
    xmp, xmp_status = _read_chunk_value(file, find_text(b"XML:com.adobe.xmp"))
    exif = tf.cond(has_binary_exif | (exif == ""), lambda: exif, lambda: _decode_raw_profile(exif))
    return exif, xmp, get_status(require_ok(exif_status), require_ok(xmp_status))


def _read_chunk_value(file: Buffer, offset: Any) -> tuple[Any, Any]:
    """Returns the content of an eXIf chunk or the decompressed value of a text chunk."""
    content = file.read_string(offset + CHUNK_HEADER_SIZE, file.read_integer(offset, 4, True))
    chunk = tf.strings.join([file.read_string(offset + 4, 4), content])
    header = r"^(eXIf|tEXt\C*?\x00|zTXt\C*?\x00\x00|iTXt\C*?\x00\C\C\C*?\x00\C*?\x00)"
    value = tf.strings.regex_replace(chunk, header, "", replace_global=False)
    is_compressed = tf.strings.regex_full_match(chunk, r"(zTXt|iTXt[^\x00]*\x00[^\x00])\C*")
    is_within_limit = ~is_compressed | (tf.strings.length(value) <= MAX_COMPRESSED_TEXT_BYTES)

    def decompress() -> Any:
        # Pillow also treats a value that fails to decompress as empty.
        return try_decode(lambda data: tf.io.decode_compressed(data, "ZLIB"), value, "")

    message = f"compressed metadata larger than {MAX_COMPRESSED_TEXT_BYTES} bytes"
    result = tf.cond(is_compressed & is_within_limit, decompress, lambda: value)
    return result, get_status((is_within_limit, message))


def _decode_raw_profile(text: Any) -> Any:
    """Converts three header lines and then hexadecimal digits to bytes."""
    digits = tf.strings.regex_replace(text, r"^(?:[^\n]*\n){3}|\s", "")
    codes = tf.cast(tf.io.decode_raw(digits, tf.uint8), tf.int32)
    nibbles = (codes % 16 + codes // 64 * 9) % 16
    pairs = tf.reshape(nibbles[: tf.size(nibbles) // 2 * 2], [-1, 2])
    byte_strings = tf.constant([bytes([value]) for value in range(256)])
    return tf.strings.reduce_join(tf.gather(byte_strings, pairs[:, 0] * 16 + pairs[:, 1]))
