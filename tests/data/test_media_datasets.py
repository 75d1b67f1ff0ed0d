"""FSDD and Flickr8k in the layouts of their public downloads."""

import itertools
import shutil

import pytest

from tf_nlm.data.datasets.media import load_flickr8k, load_fsdd

SPEAKERS = ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
FLICKR8K_TEXTS = {
    "Flickr8k.token.txt": "b.jpg#0\tA dog 's ball , red .\nb.jpg#1\tIt is n't #1 .\n"
    "a.jpg#0\tA cat .\nabsent.jpg.1#0\tNo such image .\nc.jpg#0\tA boat .\nd.jpg#0\tA van .\n\n",
    "Flickr_8k.trainImages.txt": "a.jpg\nb.jpg\n\n",
    "Flickr_8k.devImages.txt": "c.jpg\n",
    "Flickr_8k.testImages.txt": "d.jpg\n",
}


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NLM_DATA", str(tmp_path))
    return tmp_path


def write_fsdd(directory):
    directory.mkdir(parents=True)
    for digit, speaker, take in itertools.product(range(10), SPEAKERS, range(50)):
        (directory / f"{digit}_{speaker}_{take}.wav").touch()
    (directory / "._0_george_0.wav").touch()
    (directory / "7_me_0.wav").touch()


def write_flickr8k(image_directory, text_directory, **text_options):
    image_directory.mkdir(parents=True)
    text_directory.mkdir(exist_ok=True)
    for name in ("a.jpg", "b.jpg", "c.jpg", "d.jpg", "._a.jpg", "in_no_split.jpg"):
        (image_directory / name).touch()
    for name, text in FLICKR8K_TEXTS.items():
        (text_directory / name).write_text(text, **text_options)


def describe_pairs(pairs):
    return [(pair.source.name, pair.target) for pair in pairs]


def test_load_fsdd_splits_clone_and_reports_missing_recording(data_directory):
    recordings = data_directory / "fsdd/free-spoken-digit-dataset-master/recordings"
    write_fsdd(recordings)
    train, valid, test = map(load_fsdd, ("train", "valid", "test"))
    assert (len(train), len(valid), len(test)) == (2400, 300, 300)
    assert len({pair.source for pair in train + valid + test}) == 3000
    assert valid[210] == (recordings / "7_george_5.wav", "seven")
    (recordings / "3_theo_4.wav").unlink()
    with pytest.raises(FileNotFoundError, match=r"needs 3_theo_4\.wav"):
        load_fsdd("test")


@pytest.mark.parametrize(
    ("image_path", "text_path", "text_options"),
    [
        ("Flicker8k_Dataset", ".", {}),
        ("Flickr8k_Dataset/Flicker8k_Dataset", "Flickr8k_text", {}),
        ("Images", ".", {"encoding": "utf-8-sig", "newline": "\r\n"}),
    ],
)
def test_load_flickr8k_reads_unzipped_files(data_directory, image_path, text_path, text_options):
    directory = data_directory / "flickr8k"
    write_flickr8k(directory / image_path, directory / text_path, **text_options)
    assert describe_pairs(load_flickr8k("train")) == [
        ("b.jpg", "A dog's ball, red."),
        ("b.jpg", "It isn't #1."),
        ("a.jpg", "A cat."),
    ]
    assert load_flickr8k("valid") == [(directory / image_path / "c.jpg", "A boat.")]
    assert describe_pairs(load_flickr8k("test")) == [("d.jpg", "A van.")]


def test_load_flickr8k_follows_directory_symlink(data_directory):
    write_flickr8k(data_directory / "elsewhere", data_directory / "flickr8k")
    (data_directory / "flickr8k/images").symlink_to(data_directory / "elsewhere")
    assert len(load_flickr8k("train")) == 3


def test_load_flickr8k_reports_missing_image_or_caption(data_directory):
    directory = data_directory / "flickr8k"
    write_flickr8k(directory / "images", directory)
    (directory / "images/c.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"needs c\.jpg"):
        load_flickr8k("valid")
    (directory / "Flickr8k.token.txt").write_text("a.jpg#0\tA cat .\n")
    with pytest.raises(ValueError, match=r"has none for b\.jpg"):
        load_flickr8k("train")


@pytest.mark.parametrize(
    ("load", "expected"), [(load_fsdd, "github.com/Jakobovski"), (load_flickr8k, "Flickr8k_text")]
)
def test_missing_dataset_error_includes_download_instructions(load, expected, monkeypatch):
    monkeypatch.delenv("TF_NLM_DATA")
    with pytest.raises(FileNotFoundError, match=expected):
        load("test")


@pytest.mark.dataset
def test_load_fsdd_from_directory_matches_archive(tmp_path, monkeypatch):
    expected = load_fsdd("valid")
    shutil.copytree(expected[0].source.parent, tmp_path / "fsdd/recordings")
    monkeypatch.setenv("TF_NLM_DATA", str(tmp_path))
    assert describe_pairs(load_fsdd("valid")) == describe_pairs(expected)
