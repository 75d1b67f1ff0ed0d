"""The named translation, captioning and speech datasets."""

import zlib
from collections.abc import Callable

from tf_nlm.data.datasets.downloads import DatasetFile, fetch_file
from tf_nlm.data.datasets.media import load_flickr8k, load_fsdd
from tf_nlm.data.examples import Pair
from tf_nlm.data.formats.pairs import read_pairs

# Elliott, Frank, Sima'an and Specia (2016).
MULTI30K_BASE_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
MULTI30K_CHECKSUMS = {
    "train": {
        "train.de": "2c2b73fd2b548fbcde3a875e0a78d6ee94d498bfdee6bd3eae3945779e9ddf72",
        "train.en": "460a15fbd157e34a7a9957ee388c1ca247fe47af3ef25fb50442af6c274e0fc6",
    },
    "valid": {
        "val.de": "660e09eb7e1da2f856ea13ee5ad3cf6d36b3d5b0b733c857e94c5747a3dfc660",
        "val.en": "1f2a23d992769b5b3d209b0a10dd0b77c08cceb1f20dfb97ed0aafa49d107227",
    },
    "test": {
        "test_2016_flickr.de": "4be6b5b3236b79c25475c6bb829800a7ce559e9ba7a1f6c2394fe4d40be46d16",
        "test_2016_flickr.en": "399a4382932c1aadd3ceb9bef1008d388a64c76d4ae4e9d4728c6f4301cac182",
    },
}

# The contributors of tatoeba.org, as manythings.org had them on 2021-01-24. CC BY 2.0 (France).
TATOEBA = DatasetFile(
    "tatoeba_cmn_eng/cmn.txt",
    "",
    "390362328240596c895e5266bd8c26f5960f228dc0eec9b0cd11eef026209904",
)


def _load_multi30k(split: str) -> list[Pair]:
    german, english = (
        fetch_file(DatasetFile(f"multi30k/{name}.gz", f"{MULTI30K_BASE_URL}/{name}.gz", checksum))
        for name, checksum in MULTI30K_CHECKSUMS[split].items()
    )
    return read_pairs(german, english)


def _load_tatoeba(split: str) -> list[Pair]:
    """Holds out 4% each for validation and test by a hash of the English text.

    There is no official split. Held-out pairs whose Chinese text is in the train split are dropped.
    """
    splits: dict[str, list[Pair]] = {"train": [], "valid": [], "test": []}
    for pair in read_pairs(fetch_file(TATOEBA), columns=("2", "1")):
        bucket = zlib.crc32(pair.target.encode()) % 25
        splits[{0: "test", 1: "valid"}.get(bucket, "train")].append(pair)
    train_sources = set() if split == "train" else {pair.source for pair in splits["train"]}
    return [pair for pair in splits[split] if pair.source not in train_sources]


PARALLEL_DATASETS: dict[str, Callable[[str], list[Pair]]] = {
    "multi30k-de-en": _load_multi30k,
    "tatoeba-zh-en": _load_tatoeba,
    "flickr8k": load_flickr8k,
    "fsdd": load_fsdd,
}
