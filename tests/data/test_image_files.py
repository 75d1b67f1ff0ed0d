"""The Python and graph image readers, on generated files with known pixels."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from tf_nlm.data.media import read_image
from tf_nlm.serving import media

GRAY, RGB, PALETTE, GRAY_ALPHA, RGB_ALPHA = 0, 2, 3, 4, 6
CHANNEL_COUNTS = {GRAY: 1, RGB: 3, PALETTE: 1, GRAY_ALPHA: 2, RGB_ALPHA: 4}
PIXELS = np.random.default_rng(0).integers(256, size=(18, 27, 3), dtype=np.uint8)
XMP_KEYWORD, RAW_EXIF_KEYWORD = b"XML:com.adobe.xmp", b"Raw profile type exif"


@pytest.fixture(autouse=True)
def _seeded():
    """Replaces the shared fixture: setting TensorFlow's seed discards the optimized graph."""


@pytest.fixture(scope="module")
def read_in_graph():
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def read(data):
        return media.read_image(data, tf.identity)

    return lambda content: [output.numpy() for output in read(content)]


@pytest.fixture
def read_in_python(tmp_path):
    def read(content):
        (tmp_path / "image").write_bytes(content)
        return read_image(tmp_path / "image")

    return read


@pytest.fixture
def assert_pixels(read_in_graph, read_in_python):
    def assert_pixels(content, expected, graph_tolerance=0):
        np.testing.assert_array_equal(read_in_python(content), expected)
        pixels, status = read_in_graph(content)
        assert status == b"ok"
        np.testing.assert_allclose(pixels.astype(int), expected, atol=graph_tolerance)

    return assert_pixels


def create_chunk(chunk_type, content):
    checksum = zlib.crc32(chunk_type + content)
    return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)


def encode_png(samples=PIXELS, color_type=RGB, bit_depth=8, before=b"", after=b""):
    """`before` and `after` are the chunks on each side of the image data."""
    height, width = samples.shape[:2]
    bits = samples.astype(int)[..., None] >> np.arange(bit_depth)[::-1] & 1
    rows = np.pad(np.packbits(bits.reshape(height, -1), axis=1), [(0, 0), (1, 0)])
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    data = create_chunk(b"IDAT", zlib.compress(rows.tobytes()))
    chunks = [create_chunk(b"IHDR", header), before, data, after, create_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_image(mode="RGB", format="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).convert(mode).save(buffer, format, **options)
    return buffer.getvalue()


def decode_with_pillow(content):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))


def create_segment(marker, content):
    return bytes([0xFF, marker]) + struct.pack(">H", len(content) + 2) + content


def insert_segments(*segments):
    return b"\xff\xd8" + b"".join(segments) + encode_image()[2:]


def create_exif(orientation, order=">", value_type=3, thumbnail=b""):
    """With a `thumbnail`, a second directory has the orientation 8."""

    def create_directory(value, next_offset):
        field = struct.pack(order + ("H2x" if value_type == 3 else "I"), value or 0)
        entry = struct.pack(f"{order}HHI", 0x112 if value else 0x128, value_type, 1) + field
        return struct.pack(f"{order}H", 1) + entry + struct.pack(f"{order}I", next_offset)

    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8)
    if thumbnail:
        return header + create_directory(orientation, 26) + create_directory(8, 0) + thumbnail
    return header + create_directory(orientation, 0)


def create_exif_segment(*arguments, **options):
    return create_segment(0xE1, b"Exif\0\0" + create_exif(*arguments, **options))


def create_raw_profile(orientation):
    digits = (b"Exif\0\0" + create_exif(orientation)).hex("\n", 10)
    return f"\nexif\n      32\n{digits}\n".encode()


def create_xmp(orientation):
    return b'<x:xmpmeta>\n<rdf:Description \xc3\xa9 tiff:Orientation="%d"/>\n' % orientation


def create_xmp_segment(text):
    return create_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + text)


def composite_on_white(colors, alpha):
    return np.broadcast_to(np.round(255 - (255 - colors) * alpha / 255), PIXELS.shape)


def create_samples(color_type, bit_depth):
    shape = (*PIXELS.shape[:2], CHANNEL_COUNTS[color_type])
    return np.random.default_rng(1).integers(2**bit_depth, size=shape)


def scale_to_8_bits(samples, bit_depth):
    return samples >> 8 if bit_depth == 16 else samples * 255 // (2**bit_depth - 1)


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize("color_type", [GRAY_ALPHA, RGB_ALPHA])
def test_read_image_composites_alpha_channel_on_white(assert_pixels, color_type, bit_depth):
    samples = create_samples(color_type, bit_depth)
    values = scale_to_8_bits(samples, bit_depth)
    expected = composite_on_white(values[..., :-1], values[..., -1:])
    assert_pixels(encode_png(samples, color_type, bit_depth), expected)


@pytest.mark.parametrize("alphas", [b"", b"\0", b"\xff\0", b"\x80\x10"])
@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8])
def test_read_image_composites_palette_on_white(assert_pixels, bit_depth, alphas):
    indices, palette = create_samples(PALETTE, bit_depth), PIXELS.reshape(-1, 3)[: 2**bit_depth]
    chunks = create_chunk(b"PLTE", palette.tobytes())
    chunks += create_chunk(b"tRNS", alphas) if alphas else b""
    alpha = np.array(list(alphas.ljust(256, b"\xff")))[indices]
    expected = composite_on_white(palette[indices[..., 0]], alpha)
    assert_pixels(encode_png(indices, PALETTE, bit_depth, chunks), expected)


@pytest.mark.parametrize("key", [None, 0, 1])
@pytest.mark.parametrize(
    ("color_type", "bit_depth"), [*((GRAY, x) for x in (1, 2, 4, 8, 16)), (RGB, 8), (RGB, 16)]
)
def test_read_image_makes_transparent_color_white(assert_pixels, color_type, bit_depth, key):
    samples = create_samples(color_type, bit_depth)
    samples[0], samples[1] = 0, 1
    key_bytes = struct.pack(">H", key or 0) * samples.shape[2]
    chunk = b"" if key is None else create_chunk(b"tRNS", key_bytes)
    alpha = np.where((samples == key).all(axis=2, keepdims=True), 0, 255)
    expected = composite_on_white(scale_to_8_bits(samples, bit_depth), alpha)
    assert_pixels(encode_png(samples, color_type, bit_depth, chunk), expected)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "TIFF"])
def test_read_image_composites_other_formats_on_white(read_in_python, format):
    drawing, buffer = np.zeros((4, 4, 4), np.uint8), io.BytesIO()
    drawing[0, :, 3] = 255
    Image.fromarray(drawing).save(buffer, format, lossless=True)
    assert read_in_python(buffer.getvalue())[:, 0].tolist() == [[0] * 3, *[[255] * 3] * 3]


def test_read_image_scales_16_bit_pgm_and_rejects_float_pixels(read_in_python):
    assert read_in_python(b"P5 2 1 65535\n\x10\0\xff\0")[0, :, 0].tolist() == [16, 255]
    with pytest.raises(ValueError, match="32-bit pixels"):
        read_in_python(encode_image("F", "TIFF"))


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("orientation", range(10))
def test_read_image_applies_exif_orientation(assert_pixels, orientation, format):
    exif = b"Exif\0\0" + create_exif(orientation, "<>"[orientation % 2])
    content = encode_image(format=format, exif=exif)
    assert_pixels(content, decode_with_pillow(content))


def test_read_image_applies_tiff_orientation_once(read_in_python):
    content = encode_image(format="TIFF", tiffinfo={0x112: 6})
    np.testing.assert_array_equal(read_in_python(content), np.rot90(PIXELS, -1))


ROTATING_CHUNKS = {
    "exif": [(b"eXIf", create_exif(6))],
    "prefixed_exif": [(b"eXIf", b"Exif\0\0" + create_exif(6))],
    "long_value": [(b"eXIf", create_exif(6, value_type=4))],
    "text_exif": [(b"tEXt", b"exif\0" + create_exif(6))],
    "raw_profile": [(b"tEXt", RAW_EXIF_KEYWORD + b"\0" + create_raw_profile(6))],
    "compressed_raw_profile": [
        (b"zTXt", RAW_EXIF_KEYWORD + b"\0\0" + zlib.compress(create_raw_profile(6)))
    ],
    "xmp": [(b"iTXt", XMP_KEYWORD + b"\0\0\0\0\0" + create_xmp(6))],
    "xmp_element": [(b"tEXt", XMP_KEYWORD + b"\0\xe9<tiff:Orientation>6</tiff:Orientation>")],
    "compressed_xmp": [(b"iTXt", XMP_KEYWORD + b"\0\1\0en\0\0" + zlib.compress(create_xmp(6)))],
    "exif_before_others": [
        (b"eXIf", create_exif(6)),
        (b"tEXt", RAW_EXIF_KEYWORD + b"\0" + create_raw_profile(3)),
        (b"tEXt", XMP_KEYWORD + b"\0" + create_xmp(3)),
    ],
    "xmp_after_exif_without_orientation": [
        (b"eXIf", create_exif(None)),
        (b"tEXt", XMP_KEYWORD + b"\0" + create_xmp(6)),
    ],
}


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("name", ROTATING_CHUNKS)
def test_read_image_finds_png_orientation(assert_pixels, name, position):
    chunks = b"".join(itertools.starmap(create_chunk, ROTATING_CHUNKS[name]))
    assert_pixels(encode_png(**{position: chunks}), np.rot90(PIXELS, -1))


JPEG_VARIANTS = {
    "progressive": encode_image(progressive=True),
    "gray": encode_image("L"),
    "full_chroma": encode_image(subsampling=0),
    "rgb": encode_image(keep_rgb=True),
    "restart_markers": encode_image(restart_marker_blocks=1),
    "first_fill_byte": insert_segments(b"\xff", create_exif_segment(6)),
    "fill_bytes": encode_image().replace(b"\xff\xc0", b"\xff" * 300 + b"\xc0"),
    "stray_bytes": insert_segments(create_segment(0xFE, b"a"), b"\0\1", create_exif_segment(6)),
    "thumbnail": insert_segments(create_exif_segment(6, thumbnail=encode_image("L"))),
    "rotated_thumbnail": insert_segments(create_exif_segment(None, thumbnail=encode_image("L"))),
    "truncated_directory": insert_segments(
        create_segment(0xE1, b"Exif\0\0" + create_exif(6).replace(b"\0\1\1", b"\0\2\1"))
    ),
    "exif_in_comment": insert_segments(create_segment(0xFE, create_exif(6))),
    "exif_in_two_segments": insert_segments(
        create_segment(0xE1, b"Exif\0\0" + create_exif(6)[:12]),
        create_segment(0xE1, b"Exif\0\0" + create_exif(6)[12:]),
    ),
    "xmp": insert_segments(create_xmp_segment(create_xmp(6))),
    "exif_and_xmp": insert_segments(create_xmp_segment(create_xmp(6)), create_exif_segment(1)),
    "trailing_bytes": encode_image() + b"trailer\xff",
    "trailing_image": encode_image() + insert_segments(create_exif_segment(6)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", JPEG_VARIANTS)
def test_read_image_matches_pillow_on_jpeg_variant(assert_pixels, name):
    assert_pixels(JPEG_VARIANTS[name], decode_with_pillow(JPEG_VARIANTS[name]))


def test_read_image_converts_cmyk(assert_pixels):
    buffer = io.BytesIO()
    Image.fromarray(create_samples(RGB_ALPHA, 8).astype(np.uint8), "CMYK").save(buffer, "JPEG")
    assert_pixels(buffer.getvalue(), decode_with_pillow(buffer.getvalue()), graph_tolerance=1)


def test_read_image_ignores_trailing_png_and_later_frames(assert_pixels):
    assert_pixels(encode_png() + encode_png(before=create_chunk(b"eXIf", create_exif(6))), PIXELS)
    frames = [Image.fromarray(255 - PIXELS)]
    assert_pixels(encode_image(format="PNG", save_all=True, append_images=frames), PIXELS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "not a JPEG or PNG file"),
        (encode_image(format="GIF"), "not a JPEG or PNG file"),
        (encode_image()[:-100], "truncated"),
        (JPEG_VARIANTS["thumbnail"][:-100], "truncated"),
        (encode_png()[:-100], "truncated"),
        (encode_png().replace(b"IDATx", b"IDATy"), "damaged"),
        (encode_png(after=create_chunk(b"tRNS", bytes(6))), "damaged"),
        (encode_png(before=create_chunk(b"eXIf", b"not a TIFF header")), "damaged Exif metadata"),
        (insert_segments(create_exif_segment(6, value_type=9)), "an Exif orientation of an"),
        (encode_image("CMYK").replace(b"Adobe", b"Other"), "CMYK without an Adobe segment"),
        (encode_image().replace(b"\xff\xc0", b"\xff\xc9"), "not an 8-bit baseline or progressive"),
        (encode_image().replace(b"\x08\0\x12\0\x1b", b"\x08\x40\0\x40\0"), "more than 134217728"),
        (insert_segments(create_segment(0xFE, b"") * 1024), "more than 1024 segments"),
        (
            encode_png(before=create_chunk(b"zTXt", XMP_KEYWORD + bytes(2**18))),
            "compressed metadata larger than",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_graph_reader_reports_cause_of_rejection(read_in_graph, content, expected):
    pixels, status = read_in_graph(content)
    assert status.decode().startswith(expected)
    assert not pixels.any()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_graph_reader_matches_python_on_corrupted_exif(read_in_graph, read_in_python, format):
    exif, random, compared_count = Image.Exif(), np.random.default_rng(0), 0
    exif.update({0x10F: "A manufacturer", 0x112: 6, 0x131: "An editor"})
    for _ in range(100):
        metadata = bytearray(exif.tobytes())
        metadata[random.integers(6, 52)] = random.choice([0, 1, 3, 4, 5, 0x12, 0xFF])
        content = encode_image(format=format, exif=bytes(metadata))
        pixels, status = read_in_graph(content)
        if status == b"ok":
            np.testing.assert_array_equal(pixels, read_in_python(content))
            compared_count += 1
    assert compared_count > 70
