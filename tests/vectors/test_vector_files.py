import gzip
import itertools
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st

from tf_nlm.vectors import WordVectors, file_reader

FORMATS_DIRECTORY = Path(os.environ.get("TF_NLM_DATA", "")) / "formats"
VALID_FILE = b"3 2\nthe 0.5 -1\ncaf\xc3\xa9 2e-3 4\n#1 0 7.25\n"
WORDS, VALUES = ("the", "café", "#1"), np.float32([[0.5, -1], [2e-3, 4], [0, 7.25]])


def assert_vectors_equal(vectors, words, values):
    assert vectors.words == tuple(words)
    np.testing.assert_array_equal(vectors.vectors, values)


@pytest.fixture
def load_vectors(tmp_path):
    def load_vectors(content, name="vectors.txt", **options):
        (tmp_path / name).write_bytes(content)
        return WordVectors.load(tmp_path / name, **options)

    return load_vectors


def create_binary_file(terminator=b""):
    records = (b"%s %s" % (w.encode(), v.tobytes()) for w, v in zip(WORDS, VALUES, strict=True))
    return b"3 2\n" + terminator.join(records) + terminator


@pytest.mark.parametrize(
    "name",
    [
        "word2vec/word2vec_pre_kv_c",
        "word2vec/euclidean_vectors.bin",
        "word2vec/high_precision.kv.bin",
        "word2vec/high_precision.kv.txt",
        "glove/test_glove.txt",
        "fasttext/crime-and-punishment.vec",
        "fasttext/lee_fasttext.vec",
        "fasttext/toy-model.vec",
    ],
)
@pytest.mark.dataset
def test_load_matches_gensim_on_published_files(name, load_vectors, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", 1000)
    options = {"binary": name.endswith(".bin"), "no_header": name.startswith("glove")}
    reference = KeyedVectors.load_word2vec_format(FORMATS_DIRECTORY / name, **options)
    content = (FORMATS_DIRECTORY / name).read_bytes()
    assert_vectors_equal(
        load_vectors(content, "unnamed"), reference.index_to_key, reference.vectors
    )
    assert_vectors_equal(
        load_vectors(content, "unnamed", limit=1), reference.index_to_key[:1], reference.vectors[:1]
    )


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
@pytest.mark.parametrize("format", ["text", "binary", "glove"])
def test_save_is_lossless_and_readable_by_gensim(tmp_path, format, suffix):
    values = np.random.default_rng(0).normal(size=(3, 40)) * 10.0 ** np.arange(-20, 20)
    vectors, path = WordVectors(WORDS, values), tmp_path / f"vectors{suffix}"
    vectors.save(path, format)
    reference = KeyedVectors.load_word2vec_format(
        path, binary=format == "binary", no_header=format == "glove"
    )
    assert_vectors_equal(vectors, reference.index_to_key, reference.vectors)
    assert_vectors_equal(WordVectors.load(path), WORDS, vectors.vectors)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + VALID_FILE.replace(b"\n", b" \r\n\r\n"),
        b"\xef\xbb\xbf\n" + VALID_FILE.replace(b" ", b"\t").strip(),
        b"\xef\xbb\xbf" + VALID_FILE[4:].replace(b" ", b"  "),
        create_binary_file(),
        create_binary_file(b"\n"),
    ],
)
def test_load_accepts_format_variants(load_vectors, content):
    assert_vectors_equal(load_vectors(content), WORDS, VALUES)


def test_load_handles_spaces_duplicates_and_encodings(load_vectors):
    assert load_vectors(b". . . 1 2\na 3 4\nroute 66 5 6\nb 7 8\nc 9 0").words[:3] == (
        ". . .",
        "a",
        "route 66",
    )
    assert load_vectors(VALID_FILE.replace(b"#1", ("中" * 40).encode()[:98])).words[2] == "中" * 32
    with pytest.warns(UserWarning, match="repeats 1 words, such as 'the'"):
        assert_vectors_equal(load_vectors(VALID_FILE.replace(b"#1", b"the")), WORDS[:2], VALUES[:2])
    assert_vectors_equal(
        load_vectors(VALID_FILE.decode().encode("cp1252"), encoding="cp1252"), WORDS, VALUES
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_FILE[:-6], "line 4: expected a word and 2 numbers, not 1"),
        (VALID_FILE[:-10], "line 3: the file ends after 2 of 3 vectors"),
        (VALID_FILE + b"more 1 2\n", "line 5: the header promises only 3"),
        (VALID_FILE.replace(b"0.5", b"0.5 0.6"), "line 2: expected a word and 2 numbers, not 3"),
        (
            VALID_FILE.replace(b"2e-3", b"2e-3 0.5 6"),
            "line 3: expected a word and 2 numbers, not 4",
        ),
        (VALID_FILE.replace(b"7.25", b"7,25"), "line 4: '7,25' is not a number"),
        (VALID_FILE.replace(b"7.25", b"nan"), "line 4: a number is not finite"),
        (VALID_FILE.replace(b"7.25", b"1e99"), "line 4: a number is not finite"),
        (VALID_FILE.replace(b"\xc3\xa9", b"\xe9"), "line 3: not UTF-8"),
        (VALID_FILE.replace(b" ", b","), "line 1: expected a word and 1 to"),
        (VALID_FILE.decode().encode("utf-16"), "is UTF-16"),
        (b"My vectors\n" + VALID_FILE, "line 1"),
        (b"99999999999999 2" + VALID_FILE[3:], "ends after 3 of 99999999999999"),
        (b"1 99999999999\n", "line 1"),
        (create_binary_file()[:-3], "vector 3: it is cut short"),
        (create_binary_file()[:-11], "ends after 2 of 3 vectors"),
        (b"2" + create_binary_file()[1:], "vector 3: the header promises only 2"),
        (b"\xba\x16O/\x0c\0\0\0", "is a fastText model"),
        (b" \n", "is empty"),
        (VALID_FILE.replace(b"\n", b"\r"), "CR alone"),
        (b"0 2\n", "holds no vectors"),
    ],
)
def test_load_error_includes_location_in_corrupt_file(load_vectors, content, message):
    with pytest.raises(ValueError, match=f"vectors.txt.*{message}"):
        load_vectors(content)


def test_load_rejects_truncated_archive(load_vectors):
    with pytest.raises(ValueError, match="cannot be read"):
        load_vectors(gzip.compress(VALID_FILE)[:-9], "vectors.txt.gz")


@given(
    st.lists(
        st.text("a1. \t\n\xa0\u2028\ufeff中", max_size=4), min_size=1, max_size=3, unique=True
    ),
    st.sampled_from(["text", "binary", "glove"]),
    st.integers(1, 2),
)
def test_save_and_load_round_trip(tmp_path_factory, words, format, width):
    path = tmp_path_factory.getbasetemp() / "any.bin"
    vectors = WordVectors(words, np.ones((len(words), width)))
    path.unlink(missing_ok=True)
    try:
        vectors.save(path, format)
    except ValueError:
        assert not path.exists()
        assert not all(map(str.isalpha, words))
    else:
        assert_vectors_equal(WordVectors.load(path), words, vectors.vectors)


def test_save_requires_overwrite_for_existing_file(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        WordVectors(WORDS, VALUES).save(path)
    assert path.read_text() == "mine"
    WordVectors(WORDS, VALUES).save(path, overwrite=True)
    assert path.read_bytes().startswith(VALID_FILE[:15])
    assert list(tmp_path.iterdir()) == [path]


UNUSUAL_WORDS = [
    *(" ", "  ", "", "\t", "\n", "\n\n", "\n ", "\xa0", "\u3000", "\x85", "\u2028", "</s>", "0.5"),
    *("boat ", " boat", "new york", "a the", "São Paulo FC", "route 66", "10\xa0000", "a\tb"),
]


@pytest.mark.parametrize("width", [2, 50])
@pytest.mark.parametrize("is_binary", [False, True])
def test_load_reads_unusual_words_that_gensim_writes(tmp_path, is_binary, width):
    rng, path = np.random.default_rng(0), tmp_path / "vectors"
    for word, index in itertools.product(UNUSUAL_WORDS, range(3)):
        words = ["boat", "lake"]
        words.insert(index, word)
        reference = KeyedVectors(width)
        reference.add_vectors(words, rng.normal(size=(3, width)))
        reference.save_word2vec_format(path, binary=is_binary)
        assert_vectors_equal(WordVectors.load(path), words, reference.vectors)


@pytest.mark.parametrize("terminator", [b"", b"\n"])
@pytest.mark.parametrize("width", [1, 2, 5])
def test_load_keeps_binary_vectors_that_contain_spaces(
    load_vectors, monkeypatch, width, terminator
):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", 10_000)
    values = np.random.default_rng(0).normal(size=(30_000, width)).astype("<f4")
    words = [f"word{index}" for index in range(len(values))]
    records = (b"%s %s" % (x.encode(), y.tobytes()) for x, y in zip(words, values, strict=True))
    content = b"%d %d\n" % values.shape + terminator.join(records) + terminator
    assert_vectors_equal(load_vectors(content, "vectors.bin"), words, values)


def test_load_strips_padding_around_words(load_vectors):
    assert_vectors_equal(
        load_vectors(b"3 2\n  the   0.5 -1\n\n caf\xc3\xa9 2e-3 4\n#1\t\t0 7.25\n"), WORDS, VALUES
    )


def test_load_does_not_copy_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "BLOCK_BYTES", 2**16)
    values = np.ones((1000, 1000), np.float32)
    WordVectors(map(str, range(1000)), values).save(tmp_path / "vectors.bin")
    tracemalloc.start()
    try:
        WordVectors.load(tmp_path / "vectors.bin")
        assert tracemalloc.get_traced_memory()[1] < 1.6 * values.nbytes
    finally:
        tracemalloc.stop()


def test_save_and_load_accept_file_uri_and_reject_remote_uri(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my vectors.txt"
    WordVectors(WORDS, VALUES).save(path.as_uri())
    assert_vectors_equal(WordVectors.load(path.as_uri()), WORDS, VALUES)
    with pytest.raises(ValueError, match="gs://"):
        WordVectors(WORDS, VALUES).save("gs://bucket/vectors.txt")
    assert list(tmp_path.iterdir()) == [path]
