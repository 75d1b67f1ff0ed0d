"""The Python and graph audio readers, on generated files with known samples."""

import io
import itertools
import struct

import numpy as np
import pytest
import soundfile
import tensorflow as tf

from tf_nlm.data import Sound
from tf_nlm.data.media import convert_to_mono, read_sound
from tf_nlm.serving.media import read_wav

RATE = 8000
INTEGERS = np.random.default_rng(0).integers(-(2**23), 2**23, size=2002).astype("<i4")
PCM_16 = (INTEGERS >> 8).astype("<i2")
PCM_GUID_SUFFIX = bytes.fromhex("000000001000800000aa00389b71")


@pytest.fixture(autouse=True)
def _seeded():
    """Replaces the shared fixture: setting TensorFlow's seed discards the optimized graph."""


@pytest.fixture(scope="module")
def read_in_graph():
    @tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
    def read(data):
        return read_wav(data, 60)

    return lambda content: [output.numpy() for output in read(content)]


@pytest.fixture
def read_in_python(tmp_path):
    def read(content):
        (tmp_path / "sound").write_bytes(content)
        return read_sound(tmp_path / "sound")

    return read


@pytest.fixture
def assert_samples(read_in_graph, read_in_python):
    def assert_samples(content, expected):
        *graph_audio, status = read_in_graph(content)
        assert status == b"ok"
        for samples, rate in (read_in_python(content), graph_audio):
            assert rate == RATE
            np.testing.assert_allclose(samples, expected, atol=1e-6)

    return assert_samples


def create_chunk(chunk_id, content):
    return chunk_id + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)


def encode_wav(
    samples=PCM_16,
    bit_depth=16,
    channel_count=1,
    block_align=None,
    valid_bits=None,
    riff_size=None,
    data_size=None,
    before=b"",
    after=b"",
):
    """`valid_bits` selects an extensible header. `before` and `after` surround the data chunk."""
    block_align = samples.itemsize * channel_count if block_align is None else block_align
    encoding = 0xFFFE if valid_bits else 1
    fields = struct.pack(
        "<HHIIHH", encoding, channel_count, RATE, RATE * block_align, block_align, bit_depth
    )
    if valid_bits:
        fields += struct.pack("<HHIH", 22, valid_bits, 0, 1) + PCM_GUID_SUFFIX
    data_header = b"data" + struct.pack("<I", samples.nbytes if data_size is None else data_size)
    body = (
        b"WAVE" + create_chunk(b"fmt ", fields) + before + data_header + samples.tobytes() + after
    )
    return b"RIFF" + struct.pack("<I", len(body) if riff_size is None else riff_size) + body


def encode_audio(samples, format, subtype=None, rate=RATE, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=format, **options)
    return buffer.getvalue()


def decode_with_libsndfile(content):
    return soundfile.read(io.BytesIO(content), always_2d=True)[0].mean(axis=1)


def create_signal(rate, seconds=2, channel_count=1):
    """Noise and then a tone, so that the first frames have the highest bit rate."""
    samples = 0.3 * np.sin(np.arange(rate * seconds) * 2000 / rate)
    samples[: rate // 5] = np.random.default_rng(0).uniform(-0.5, 0.5, rate // 5)
    return np.tile(samples[:, None], channel_count)


def remove_xing_frame(content):
    return content[content.index(content[:2], content.index(b"LAME")) :]


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_readers_match_libsndfile_on_closed_and_unclosed_files(assert_samples, format, subtype):
    for channel_count in (1, 2, 7):
        content = encode_audio(PCM_16.reshape(-1, channel_count) / 2**15, format, subtype)
        expected = decode_with_libsndfile(content)
        assert_samples(content, expected)
        offset = 28 if format == "RF64" else content.index(b"data") + 4
        assert_samples(content[:offset] + bytes(4) + content[offset + 4 :], expected)


FILE_SIZE = len(encode_wav())
LIST_CHUNK = create_chunk(b"LIST", b"INFO" + create_chunk(b"ICMT", b"a" * 2000))
HEADER_VARIANTS = {
    "both_zero": {"riff_size": 0, "data_size": 0},
    "initial_libsndfile_header": {"riff_size": 8, "data_size": 0},
    "empty_file_header": {"riff_size": 36, "data_size": 0},
    "zero_riff_size": {"riff_size": 0},
    "maximum_sizes": {"riff_size": 2**32 - 1, "data_size": 2**32 - 1},
    "pipe": {"riff_size": 0x7FFFF024, "data_size": 0x7FFFF000},
    "file_size": {"riff_size": FILE_SIZE, "data_size": FILE_SIZE},
    "riff_size": {"data_size": FILE_SIZE - 8},
    "wrong_block_align": {"block_align": 4},
    "12_bits": {"bit_depth": 12},
    "odd_chunk": {"before": create_chunk(b"JUNK", b"abc")},
    "trailing_chunk": {"after": LIST_CHUNK},
    "trailing_tag": {"after": b"ID3\3\0\0\0\0\x10\0" + b"a" * 2048},
    "trailing_zeros": {"after": bytes(4096)},
    "trailing_bytes": {"after": b"\1\2\3"},
}


@pytest.mark.parametrize("name", HEADER_VARIANTS)
def test_readers_return_all_samples_of_header_variant(assert_samples, name):
    assert_samples(encode_wav(**HEADER_VARIANTS[name]), PCM_16 / 2**15)


@pytest.mark.parametrize("after", [b"", LIST_CHUNK], ids=["nothing", "chunk"])
def test_readers_accept_empty_recording(assert_samples, after):
    assert_samples(encode_wav(PCM_16[:0], after=after), [])


@pytest.mark.parametrize("valid_bits", [None, 24])
@pytest.mark.parametrize("layout", ["high", "sign_extended", "zero_extended"])
def test_readers_decode_24_bits_in_4_bytes(assert_samples, layout, valid_bits):
    layouts = {"high": INTEGERS << 8, "sign_extended": INTEGERS, "zero_extended": INTEGERS % 2**24}
    for channel_count, frame_count in itertools.product((1, 2), (10, 1001)):
        sample_count = channel_count * frame_count
        content = encode_wav(layouts[layout][:sample_count], 24, channel_count, None, valid_bits)
        expected = INTEGERS[:sample_count].reshape(frame_count, -1).mean(axis=1) / 2**23
        assert_samples(content, expected)


def test_readers_decode_24_valid_bits_of_32(assert_samples):
    assert_samples(encode_wav(INTEGERS << 8, 32, valid_bits=24), INTEGERS / 2**23)


@pytest.mark.parametrize(
    ("content", "message", "expected_status"),
    [
        *((encode_wav()[:-count], "truncated", "truncated") for count in (1, 8, 36, 44, 3000)),
        (encode_wav(before=create_chunk(b"JUNK", b"") * 200)[:-9], "truncated", "truncated"),
        (encode_wav(data_size=3 * 2**30), "truncated", "truncated"),
        (encode_audio(PCM_16, "RF64")[:-100], "truncated", "truncated"),
        (encode_wav()[:30], "damaged", "truncated"),
        (encode_wav() * 2, "second WAV file", "several WAV files"),
        (encode_wav(data_size=100), "3904 bytes after", "more data than the header declares"),
        (encode_wav(INTEGERS * 255, 24), "use all 4 bytes", "24-bit samples that use 4 bytes"),
        (encode_wav(channel_count=77), "at most 64 channels", "more than 64 channels"),
        (encode_wav(channel_count=0), "damaged", "damaged"),
        (b"", "not a sound file", "not a WAV file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_readers_report_cause_of_rejection(
    read_in_graph, read_in_python, content, message, expected_status
):
    with pytest.raises(ValueError, match=message):
        read_in_python(content)
    samples, _, status = read_in_graph(content)
    assert (status.decode(), len(samples)) == (expected_status, 0)


def test_graph_reader_matches_python_on_corrupted_headers(read_in_graph, read_in_python):
    random, compared_count = np.random.default_rng(0), 0
    originals = [encode_wav(after=LIST_CHUNK), encode_wav(INTEGERS << 8, 32, 2, valid_bits=24)]
    for original in originals * 150:
        content = bytearray(original)
        offset = random.integers(4, original.index(b"data") + 8)
        content[offset] = random.choice([0, 1, 2, 3, 4, 8, 16, 24, 32, 0xFF])
        samples, rate, status = read_in_graph(bytes(content))
        if status == b"ok":
            expected = read_in_python(content)
            assert rate == expected.rate
            np.testing.assert_allclose(samples, expected.samples, atol=1e-6)
            compared_count += 1
    assert compared_count > 100


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
def test_read_sound_reads_whole_mp3_without_length_frame(read_in_python, rate, channel_count):
    content = encode_audio(create_signal(rate, 2, channel_count), "MP3", rate=rate)
    expected = decode_with_libsndfile(content)
    np.testing.assert_allclose(read_in_python(content).samples, expected, atol=1e-6)
    samples = read_in_python(remove_xing_frame(content)).samples
    encoder_delay = 576
    np.testing.assert_allclose(samples[encoder_delay:][: len(expected)], expected, atol=1e-5)
    assert len(samples) < len(expected) + 4 * 1152


@pytest.mark.parametrize(
    ("format", "subtype", "prefix", "suffix"),
    [
        ("MP3", None, b"", b""),
        ("MP3", None, b"ID3\3\0\0\0\0\0\x20" + b"\xff\xfb\x90\0" * 8, b"TAG" + b"\xff\xf3a" * 41),
        ("OGG", "VORBIS", b"", b""),
        ("OGG", "OPUS", b"", b""),
    ],
    ids=["mp3", "tagged_mp3", "vorbis", "opus"],
)
def test_read_sound_reads_concatenated_files(read_in_python, format, subtype, prefix, suffix):
    parts = [encode_audio(create_signal(RATE, size, size), format, subtype) for size in (1, 2, 1)]
    samples = read_in_python(b"".join(prefix + part + suffix for part in parts)).samples
    expected = np.concatenate(list(map(decode_with_libsndfile, parts)))
    np.testing.assert_allclose(samples, expected, atol=1e-5)


@pytest.mark.parametrize("has_lengths", [(True, False), (False, True), (False, False)])
def test_read_sound_reads_concatenated_mp3_without_length_frames(read_in_python, has_lengths):
    content = encode_audio(create_signal(44_100), "MP3", rate=44_100)
    parts = [content if has_length else remove_xing_frame(content) for has_length in has_lengths]
    assert 4 <= len(read_in_python(b"".join(parts)).samples) / 44_100 < 4.15


@pytest.mark.parametrize("format", ["MP3", "OGG", "FLAC"])
def test_read_sound_is_independent_of_block_size(read_in_python, monkeypatch, format):
    monkeypatch.setattr("tf_nlm.data.media.BLOCK_SAMPLES", 4096)
    content = encode_audio(create_signal(RATE), format)
    expected = decode_with_libsndfile(content)
    np.testing.assert_allclose(read_in_python(content).samples, expected, atol=1e-6)


def test_read_sound_rejects_sample_rate_change(read_in_python):
    parts = [encode_audio(create_signal(rate), "MP3", rate=rate) for rate in (8000, 16_000)]
    with pytest.raises(ValueError, match="changes its rate from 8000 to 16000 Hz"):
        read_in_python(b"".join(parts))


@pytest.mark.parametrize("format", ["MP3", "OGG", "FLAC", "AIFF", "AU", "W64"])
def test_read_sound_rejects_truncated_file(read_in_python, format):
    content = encode_audio(create_signal(RATE, 8), format)
    assert len(read_in_python(content).samples) == 8 * RATE
    with pytest.raises(ValueError, match=r"sound is (truncated|damaged)"):
        read_in_python(content[: len(content) * 4 // 5])


@pytest.mark.parametrize("samples", [PCM_16.tolist(), PCM_16.astype("i4"), INTEGERS.astype("i8")])
def test_read_sound_rejects_integers_in_wider_type(samples):
    with pytest.raises(ValueError, match=r"received int\d\d samples .*np\.int16"):
        read_sound(Sound(samples, RATE))


def test_convert_to_mono_rejects_list_of_integers():
    with pytest.raises(ValueError, match="must fill the range"):
        convert_to_mono([0, 1000, -1000])


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([0, 0], [0, 0]),
        ([0, 0.5, -1], [0, 0.5, -1]),
        (np.uint8([128, 192]), [0, 0.5]),
        (np.int16([0, 2**14]), [0, 0.5]),
        (np.int32([1, 2**30]), [0, 0.5]),
        (np.int32([0, 2**15]), [0, 2**-16]),
    ],
)
def test_read_sound_scales_samples_by_type(samples, expected):
    np.testing.assert_allclose(read_sound(Sound(samples, RATE)).samples, expected, atol=1e-7)
