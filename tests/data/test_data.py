import bz2
import gzip
import hashlib
import lzma
import socket
import subprocess
import sys

import pytest

import tf_nlm
from tf_nlm.data import lines, load, read_lines
from tf_nlm.data.datasets import downloads

TEXT = "Café one\n\n二 \u2028 two\n"
LINES = ["Café one", "", "二 \u2028 two"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", TEXT.encode()),
        ("unterminated.txt", TEXT.rstrip().encode()),
        ("windows.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("old_mac.txt", TEXT.replace("\n", "\r").encode()),
        ("text.GZ", gzip.compress(TEXT.encode(), mtime=0)),
        ("text.bz2", bz2.compress(TEXT.encode())),
        ("text.xz", lzma.compress(TEXT.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_lines_handles_line_endings_and_compression(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    file = read_lines(tmp_path / name)
    assert list(file) == list(file) == file.read_records() == LINES


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 7])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_read_lines_follows_byte_order_mark_across_chunks(
    tmp_path, monkeypatch, chunk_size, newline, encoding
):
    monkeypatch.setattr(lines, "CHUNK_SIZE", chunk_size)
    (tmp_path / "text").write_bytes(f"\ufeff{TEXT}😀\n\n".replace("\n", newline).encode(encoding))
    assert list(read_lines(tmp_path / "text")) == [*LINES, "😀", ""]


def test_read_lines_rejects_line_past_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 100_000)
    path = tmp_path / "text.gz"
    path.write_bytes(gzip.compress(b"a\n" + b"b" * 100_000 + b"\nc"))
    assert list(map(len, read_lines(path))) == [1, 100_000, 1]
    # The truncated end of the archive is never reached.
    path.write_bytes(gzip.compress(b"a\n" + b"b" * 1_000_000)[:-9])
    for read in (lambda: list(read_lines(path)), lambda: tf_nlm.data.read_labelled(path)):
        with pytest.raises(ValueError, match="line 2: longer than the limit of 100,000"):
            read()


def test_read_lines_reads_socket_as_standard_input():
    code = "from tf_nlm.data import read_lines; x = read_lines('-'); print([*x, *x])"
    writer, reader = socket.socketpair()
    with writer, reader:
        writer.sendall(b"a\nb\n")
        writer.shutdown(socket.SHUT_WR)
        output = subprocess.check_output([sys.executable, "-c", code], stdin=reader, text=True)
    assert output == "['a', 'b', 'a', 'b']\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "gb18030"])
def test_read_lines_uses_encoding_argument(tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding=encoding)
    assert list(read_lines(tmp_path / "text", encoding=encoding)) == LINES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n\n", "a.txt is empty"),
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2: not UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt, line 2: not"),
        ("a.txt", "one\ncafé".encode()[:-1], "line 2: not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.gz", gzip.compress(b"one two", mtime=0)[:-9], "a.gz cannot be read"),
        ("a.xz", b"not compressed at all", "a.xz cannot be read"),
    ],
)
def test_read_lines_error_includes_path_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_lines(tmp_path / name))


def test_read_lines_and_load_validate_arguments_eagerly(tmp_path):
    with pytest.raises(FileNotFoundError, match="gone"):
        read_lines(tmp_path / "gone")
    with pytest.raises(IsADirectoryError):
        read_lines(tmp_path)
    with pytest.raises(ValueError, match="unknown text encoding"):
        read_lines(__file__, encoding="klingon")
    with pytest.raises(ValueError, match="did you mean 'valid'"):
        load("ptb", "validation")


def test_fetch_file_verifies_checksum_and_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NLM_CACHE", str(tmp_path / "cache"))
    remote = tmp_path / "remote"
    source = downloads.DatasetFile(
        "set/train.txt", remote.as_uri(), hashlib.sha256(b"right").hexdigest()
    )
    with pytest.raises(OSError, match="cannot download"):
        downloads.fetch_file(source)
    remote.write_bytes(b"wrong")
    with pytest.raises(ValueError, match="sha256"):
        downloads.fetch_file(source)
    assert not list((tmp_path / "cache/data/set").iterdir())
    remote.write_bytes(b"right")
    downloads.fetch_file(source)
    remote.unlink()
    assert downloads.fetch_file(source).read_bytes() == b"right"


@pytest.mark.dataset
def test_wikitext2_token_count_includes_blank_lines():
    tokenizer = tf_nlm.text.WordTokenizer.train(load("wikitext2", "train"), 10**6, "spaces")
    assert tokenizer.vocabulary_size == 33_278
    assert len(tokenizer.encode_stream(load("wikitext2", "test"))) == 245_569
