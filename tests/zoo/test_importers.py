"""Published weights, compared with their authors' reference values."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

from tests.helpers.support import fetch_hub_directory
from tf_nlm import tasks, zoo
from tf_nlm.preprocessing.packing import Packer, collate_windows

MINILM_REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
ELMO_DIRECTORY = Path(os.environ.get("TF_NLM_DATA", ""), "elmo_fixture")


@pytest.mark.dataset
@pytest.mark.parametrize("name", ["bilm_tf", "allennlp"])
def test_elmo_matches_stateful_reference(name):
    model, state = zoo.load(ELMO_DIRECTORY / name), None
    packer = Packer(model.tokenizer, None, truncation=False)
    (path,) = (ELMO_DIRECTORY / name).glob("*sentences.json")
    for batch, sentences in enumerate(zip(*json.loads(path.read_text()), strict=True)):
        character_ids = [
            model.tokenizer.encode_characters(sentence.split()) for sentence in sentences
        ]
        inputs = collate_windows([next(packer.pack(0, x)) for x in character_ids])
        layers, state = model.network.read(inputs["ids"], inputs["padding_mask"], state)
        for row, words in enumerate(character_ids):
            with h5py.File(ELMO_DIRECTORY / name / f"lm_embeddings_{row}.hdf5") as file:
                expected = np.concatenate(file[str(batch)][()], axis=-1)
            np.testing.assert_allclose(layers[-1][row, 1 : len(words) + 1], expected, 0, 1e-5)
        if batch == 0:
            mixed = model.embed_tokens([sentence.split() for sentence in sentences])[0]
            np.testing.assert_allclose(mixed, np.mean(layers, 0)[0, 1 : len(mixed) + 1], 0, 1e-5)


@pytest.mark.dataset
def test_elmo_error_names_missing_file_and_unexpected_weight(tmp_path):
    shutil.copyfile(ELMO_DIRECTORY / "bilm_tf/lm_weights.hdf5", tmp_path / "elmo_weights.hdf5")
    with pytest.raises(ValueError, match=r"one file named \*options.json"):
        zoo.load(tmp_path)
    options = (ELMO_DIRECTORY / "bilm_tf/options.json").read_text()
    (tmp_path / "elmo_options.json").write_text(options.replace('"n_layers": 2', '"n_layers": 1'))
    with pytest.raises(ValueError, match="unexpected weight: RNN_0/RNN/MultiRNNCell/Cell1"):
        zoo.load(tmp_path)


@pytest.mark.dataset
@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("lstm", {"dim": 10**8}, "cell_width=100000000"),
        ("lstm", {"n_layers": 10**6}, "num_layers=1000000"),
        ("lstm", {"dim": 4000, "projection_dim": 4000}, "configured sizes need more"),
        ("char_cnn", {"filters": [[10**9, 4]]}, "filter widths"),
        ("char_cnn", {"max_characters_per_token": 10**9}, "max_characters"),
    ],
)
def test_elmo_rejects_sizes_beyond_its_weights(tmp_path, section, change, message):
    shutil.copyfile(ELMO_DIRECTORY / "bilm_tf/lm_weights.hdf5", tmp_path / "weights.hdf5")
    options = json.loads((ELMO_DIRECTORY / "bilm_tf/options.json").read_text())
    options[section] |= change
    (tmp_path / "options.json").write_text(json.dumps(options))
    with pytest.raises(ValueError, match=message):
        zoo.load(tmp_path)


@pytest.mark.network
def test_sentence_transformer_matches_documented_similarities():
    model = zoo.load(f"hf://{MINILM_REPOSITORY}")
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = model.embed(texts)
    expected = [[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]]
    np.testing.assert_allclose(vectors @ vectors.T, expected, atol=1e-4)
    assert (type(model), model.max_length) == (tasks.Embedder, 256)


@pytest.mark.network
def test_load_imports_entry_from_hub():
    model, manifest = zoo.load("distilgpt2"), zoo.info("distilgpt2")
    assert model.count_params() == manifest.parameters == 81_912_576
    assert model.generate(["One, two, three, four,"], 4) == [" five, six,"]


@pytest.fixture
def checkpoint_directory(tmp_path):
    for path in fetch_hub_directory(MINILM_REPOSITORY).rglob("*.*"):
        copy = tmp_path / path.relative_to(fetch_hub_directory(MINILM_REPOSITORY))
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.network
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "roberta"}, "type 'roberta'"),
        ("config.json", {"architectures": ["BertForQuestionAnswering"]}, "BertForQuestionAnsw"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "silu"}, "hidden_act to 'silu'"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_hidden_layers": 7}, r"lacks the weight encoder\.layer\.6"),
        ("config.json", {"num_hidden_layers": 5}, r"unexpected weight: encoder\.layer\.5"),
        ("config.json", {"intermediate_size": 8}, r"is \(1536, 384\) there and \(8, 384\)"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class"),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "normalizer to 'NFKC'"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "cls_token and mean_tokens"),
    ],
)
def test_load_error_names_unsupported_setting(checkpoint_directory, file, change, message):
    (checkpoint_directory / file).write_bytes(
        json.dumps(json.loads((checkpoint_directory / file).read_bytes()) | change).encode()
    )
    with pytest.raises(ValueError, match=message):
        zoo.load(checkpoint_directory)


@pytest.mark.network
def test_load_error_names_missing_or_corrupt_file(checkpoint_directory):
    weights = checkpoint_directory / "model.safetensors"
    weights.write_bytes(safetensors.numpy.save({"a": np.ones(9)})[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        zoo.load(checkpoint_directory)
    weights.rename(checkpoint_directory / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        zoo.load(checkpoint_directory)
    with pytest.raises(OSError, match="cannot download hf://not a name"):
        zoo.load("hf://not a name")
