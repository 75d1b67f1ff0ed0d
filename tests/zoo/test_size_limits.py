"""A manifest whose sizes exceed its weights file is rejected before the network is built."""

import json
import shutil

import keras
import pytest

from tests.helpers.support import ROOT
from tf_nlm import zoo
from tf_nlm.models.registry import deserialize_network
from tf_nlm.models.size_limits import enforce_stored_sizes
from tf_nlm.training.recipe import flatten_dict, unflatten_dict

MANIFESTS = {name: zoo.info(name) for name in zoo.list()}
NETWORKS = {
    name: manifest.network
    for name, manifest in MANIFESTS.items()
    if manifest.task["name"] != "WordVectors"
}


@pytest.mark.parametrize("name", NETWORKS)
def test_enforce_stored_sizes_checks_every_integer_option(name):
    options = flatten_dict(NETWORKS[name])
    deserialize_network(NETWORKS[name])
    for key, value in options.items():
        is_list = isinstance(value, list)
        is_size = type(value[0] if is_list and value else value) is int
        if is_size and not key.endswith(("top_frequency", "_clip", "_scale")):
            changed = unflatten_dict(options | {key: [10**6] if is_list else 10**6})
            with (
                pytest.raises(ValueError, match=key.split(".")[-1]),
                enforce_stored_sizes(changed, {"embedding": (50_000, 768)}, "weights"),
            ):
                pass


@pytest.mark.parametrize(
    ("name", "section", "change", "message"),
    [
        ("language_model", "network", {"width": 20_000}, "large enough for width=20000"),
        ("language_model", "network", {"num_layers": 100_000}, "too few for num_layers=100000"),
        ("language_model", "network", {"embedding_width": 4000}, r"need more, .* \(4000, "),
        ("gpt", "network", {"width": 4000}, "need more"),
        ("ngram", "network", {"order": 10**9}, "too few for order"),
        ("tagger", "task", {"recurrent_width": 10**6}, "need more"),
    ],
)
def test_load_rejects_sizes_beyond_the_weights(name, section, change, message, tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/v1" / name, tmp_path / name)
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest[section] |= change
    (directory / "manifest.json").write_text(json.dumps(manifest))
    add_weight = keras.layers.Layer.add_weight
    with pytest.raises(ValueError, match=f"does not fit the network.*{message}"):
        zoo.load(directory)
    assert keras.layers.Layer.add_weight is add_weight
