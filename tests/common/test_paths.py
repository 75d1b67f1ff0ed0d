"""Local paths, file URIs and archive extraction."""

import hashlib
import io
import tarfile
from pathlib import Path

import pytest

from tf_nlm import training, zoo
from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.data.datasets import downloads
from tf_nlm.serving import warm_up


@pytest.mark.parametrize("convert", [str, Path])
def test_to_local_path_accepts_paths_and_file_uris(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "café #1?"
    assert to_local_path(convert(path.as_uri())) == path
    assert to_local_path(convert(f"FILE://{path}")) == path
    assert to_local_path(convert("~/model")) == tmp_path / "model"
    for name in ("runs/12:30", "run:1", "100%25", "~no-such-user"):
        assert to_local_path(convert(name)) == Path(name)


def test_to_local_path_is_idempotent_on_a_directory_named_like_a_scheme():
    assert to_local_path(to_local_path("./gs:/model")) == Path.cwd() / "gs:/model"


@pytest.mark.parametrize("convert", [str, Path])
@pytest.mark.parametrize("scheme", ["gs", "s3", "hf", "https", "s3+http"])
def test_to_local_path_error_includes_unsupported_scheme(convert, scheme):
    with pytest.raises(ValueError, match="is not supported") as error:
        to_local_path(convert(f"{scheme}://bucket/model"))
    assert f"{scheme}://" in str(error.value)


def test_to_local_path_accepts_only_localhost():
    assert to_local_path("file://localhost/models") == Path("/models")
    with pytest.raises(ValueError, match="whose host is runs"):
        to_local_path("file://runs/model")


def test_zoo_and_train_use_file_uris_and_reject_other_schemes(lm, lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = (tmp_path / "my model").as_uri()
    assert zoo.save(lm, uri) == tmp_path / "my model"
    assert zoo.load(uri).count_params() == zoo.info(uri).parameters
    training.train("ngram-ptb", (tmp_path / "run").as_uri(), train=lines)
    for call in (
        zoo.load,
        lambda location: zoo.save(lm, location),
        lambda location: training.train("ngram-ptb", location, train=lines),
        lambda location: training.train("glove-enwiki", location, train=lines),
    ):
        with pytest.raises(ValueError, match="gs:// is not supported"):
            call("gs://bucket/model")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my model", "run"]


def test_read_requests_reads_a_path_with_brackets(tmp_path):
    export, requests = tmp_path / "run[1]", {"score": {"text": b"a"}}
    export.mkdir()
    warm_up.write_requests(export, "model", requests)
    assert warm_up.read_requests(export) == requests


def create_archive(directory, name, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.size = member_type, 4
    with tarfile.open(directory / "a.tar", "w") as archive:
        archive.addfile(member, io.BytesIO(b"text"))
    checksum = hashlib.sha256((directory / "a.tar").read_bytes()).hexdigest()
    return downloads.DatasetFile("a.tar", "", checksum)


def test_unpack_archive_extracts_only_regular_files_inside_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NLM_DATA", str(tmp_path))
    monkeypatch.setenv("TF_NLM_CACHE", str(tmp_path / "cache"))
    assert (downloads.unpack_archive(create_archive(tmp_path, "a/b")) / "a/b").read_text() == "text"
    for member in (["../b"], [str(tmp_path / "b")], ["b", tarfile.SYMTYPE]):
        with pytest.raises(ValueError, match="expected a regular file inside"):
            downloads.unpack_archive(create_archive(tmp_path, *member))
