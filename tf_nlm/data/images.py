"""Converts any Pillow image to RGB. `tf_nlm.serving.media.images` does the same in a graph."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps


def decode_rgb(file: Any) -> Image.Image:
    """Decodes an open image file, composites it on white and applies its orientation."""
    image = _decode_8_bits(file)
    rgb = Image.new("RGB", image.size, "white")
    if image.mode in ("RGB", "L", "CMYK") and "transparency" not in image.info:
        rgb.paste(image)
    else:
        rgba = image.convert("RGBA")
        rgb.paste(rgba, mask=rgba)
    # `exif_transpose` serializes the other tags again, and fails on those with an unexpected type.
    try:
        orientation = file.getexif().get(ExifTags.Base.Orientation, 1)
    except (IndexError, SyntaxError, struct.error) as error:
        raise ValueError(f"its Exif metadata is damaged: {error}") from error
    rgb.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def _decode_8_bits(file: Any) -> Any:
    """Pillow clips 16-bit gray, and compares a 16-bit transparent color with 8-bit pixels."""
    is_16_bit_rgb = file.format == "PNG" and any(tile.args == "RGB;16B" for tile in file.tile)
    file.load()
    if file.mode.startswith("I;16") or (file.mode == "I" and file.format == "PPM"):
        pixels = np.atleast_3d(np.asarray(file))
    elif is_16_bit_rgb and "transparency" in file.info:
        pixels = np.asarray(file, np.uint16) << 8 | _decode_low_bytes(file.filename)
    elif file.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no defined range; save it with 8 or 16 bits")
    else:
        return file
    if "transparency" in file.info:
        is_transparent = (pixels == file.info["transparency"]).all(axis=2, keepdims=True)
        pixels = np.where(is_transparent, 0xFFFF, pixels)
    pixels = (pixels >> 8).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _decode_low_bytes(path: str) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of each sample, which is the low one in the other byte order."""
    with Image.open(path) as file:
        file.tile = [tile._replace(args="RGB;16L") for tile in file.tile]
        return np.asarray(file)
