"""The named audio and image datasets, which users unpack under `$TF_NLM_DATA`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from tf_nlm.data.datasets.downloads import DatasetFile, fetch_file, unpack_archive
from tf_nlm.data.examples import Pair
from tf_nlm.data.lines import read_file

# The Free Spoken Digit Dataset, by Zohar Jackson and its contributors. CC BY-SA 4.0.
FSDD_INSTRUCTIONS = (
    "clone https://github.com/Jakobovski/free-spoken-digit-dataset at commit 26eb9aa there"
)
FSDD_ARCHIVE = DatasetFile(
    "fsdd/recordings.tar.xz", "", "fd786690c964edc9b7957f71c1c1ff344d62b4fb4338acfe52358c9033c4cdc4"
)
FSDD_SPEAKERS = ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
# The test split is the official one. The validation split is part of the official training split.
FSDD_TAKES = {"test": range(5), "valid": range(5, 10), "train": range(10, 50)}
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

# Hodosh, Young and Hockenmaier (2013).
FLICKR8K_INSTRUCTIONS = (
    "unzip Flickr8k_Dataset.zip and Flickr8k_text.zip there, from "
    "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k/"
)
FLICKR8K_SPLIT_NAMES = {"train": "train", "valid": "dev", "test": "test"}
FLICKR8K_CAPTIONS = DatasetFile(
    "flickr8k/Flickr8k.token.txt",
    "",
    "1e1f3a371ba1a1bf742e6930521c037e046b2bf3fcc2390ba8405e0301ed7689",
)
# The copy of 128 x 128 pixels on which the zoo entry was trained and scored.
FLICKR8K_REDUCED_CHECKSUMS = {
    "train": "e092f8358cf0dcc43efaec6566d5d870055b79e53a0aac4e3ab415e8babd82bd",
    "dev": "914a2865c26e63fd87248f3cf0a3370ff5e77858d75c98fe1ddc5f6073979ab1",
    "test": "6090858157361f6faaec2dd126a4300f9217a9f02dffd01b0a8a37e8b54ddcff",
}


def load_fsdd(split: str) -> list[Pair]:
    """Returns each recording of `split` with its digit as a word, sorted by file name."""
    files = _index_data_directory("fsdd")
    if Path(FSDD_ARCHIVE.path).name in files:
        files = _index_files(unpack_archive(FSDD_ARCHIVE))
    words = {
        f"{digit}_{speaker}_{take}.wav": word
        for digit, word in enumerate(DIGITS)
        for speaker in FSDD_SPEAKERS
        for take in FSDD_TAKES[split]
    }
    paths = _select_files(files, sorted(words), "fsdd", FSDD_INSTRUCTIONS)
    return [Pair(path, words[name]) for name, path in paths.items()]


def load_flickr8k(split: str) -> list[Pair]:
    """Returns each image of `split` once per caption, with the caption detokenized."""
    files, split_name = _index_data_directory("flickr8k"), FLICKR8K_SPLIT_NAMES[split]
    if (archive_name := f"images128_{split_name}.tar.gz") in files:
        archive = DatasetFile(
            f"flickr8k/{archive_name}", "", FLICKR8K_REDUCED_CHECKSUMS[split_name]
        )
        images, captions_path = _index_files(unpack_archive(archive)), fetch_file(FLICKR8K_CAPTIONS)
    else:
        text_names = [f"Flickr_8k.{split_name}Images.txt", "Flickr8k.token.txt"]
        text_files = _select_files(files, text_names, "flickr8k", FLICKR8K_INSTRUCTIONS)
        split_path, captions_path = text_files.values()
        image_names = [name for line in read_file(split_path) for name in line.split()]
        images = _select_files(files, image_names, "flickr8k", FLICKR8K_INSTRUCTIONS)
    rows = (re.fullmatch(r"(.+?)#\d\t(.*)", line) for line in read_file(captions_path))
    pairs = [Pair(images[row[1]], _detokenize(row[2])) for row in rows if row and row[1] in images]
    if uncaptioned := set(images.values()) - {pair.source for pair in pairs}:
        raise ValueError(
            f"{captions_path} must have a line NAME#0<tab>CAPTION for each image, and has none "
            f"for {min(uncaptioned).name}"
        )
    return pairs


def _detokenize(caption: str) -> str:
    return re.sub(r" ([.,;:!?]|'s\b|n't\b)", r"\1", caption.strip())


def _index_data_directory(name: str) -> dict[str, Path]:
    data_directory = os.environ.get("TF_NLM_DATA")
    return _index_files(Path(data_directory, name).absolute()) if data_directory else {}


def _index_files(directory: Path) -> dict[str, Path]:
    """Maps file names to paths at any depth, since unzip tools differ in how they nest."""
    return {
        name: Path(parent, name)
        for parent, _, names in sorted(os.walk(directory, followlinks=True), reverse=True)
        for name in names
    }


def _select_files(
    files: Mapping[str, Path], names: list[str], dataset_name: str, instructions: str
) -> dict[str, Path]:
    if missing := [name for name in names if name not in files]:
        raise FileNotFoundError(
            f"the data set {dataset_name} needs {missing[0]} under $TF_NLM_DATA/{dataset_name} "
            f"(TF_NLM_DATA={os.environ.get('TF_NLM_DATA', '')!r}); {instructions}"
        )
    return {name: files[name] for name in names}
