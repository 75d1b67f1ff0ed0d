"""Every setting of a Hugging Face directory is applied, or raises an error that names it."""

import io
import json
import sys

import huggingface_hub
import pytest
import tensorflow as tf
from tokenizers import processors

from tests.helpers.checkpoints import BYTE_PAIRS, update_json, write_bert, write_gpt2, write_modules
from tf_nlm import zoo
from tf_nlm.preprocessing.packing import Packer
from tf_nlm.serving.tokenizers import create_graph_tokenizer
from tf_nlm.text.byte_pair_tokenizer import END_OF_TEXT
from tf_nlm.zoo.importers import hub, hugging_face
from tf_nlm.zoo.importers.generation import read_generation_options
from tf_nlm.zoo.importers.tokenizers import read_byte_pairs
from tf_nlm.zoo.weights import ArrayFile

END_ID = BYTE_PAIRS.index(END_OF_TEXT)


def create_processor(single, pair):
    single, pair = (layout.replace("END", END_OF_TEXT) for layout in (single, pair))
    return processors.TemplateProcessing(single, pair, [(END_OF_TEXT, END_ID)])


@pytest.mark.parametrize(
    "processor",
    [
        None,
        processors.ByteLevel(),
        create_processor("END $A", "END $A END:1 $B:1"),
        processors.Sequence([processors.ByteLevel(), create_processor("$A END", "$A $B END")]),
    ],
)
def test_gpt2_tokenizer_applies_its_post_processor(tmp_path, processor):
    reference = write_gpt2(tmp_path, processor, is_classifier=True)
    tokenizer = zoo.load(zoo.save(zoo.load(tmp_path), tmp_path / "copy")).tokenizer
    assert tokenizer.encode("e\u0301") == reference.encode("e\u0301").ids
    (window,) = Packer(tokenizer, None, False).encode([("a", "b")])
    assert window.ids.tolist() == reference.encode("a", "b").ids


def test_gpt2_prompt_starts_with_the_token_of_its_post_processor(tmp_path):
    write_gpt2(tmp_path)
    assert zoo.load(tmp_path).tokenizer.prompt_start_id is None
    write_gpt2(tmp_path, create_processor("END $A", "$A $B"))
    assert zoo.load(tmp_path).tokenizer.prompt_start_id == END_ID


@pytest.mark.parametrize(
    ("processor", "is_classifier", "message"),
    [
        (processors.RobertaProcessing(("a", 97), ("b", 98)), True, "post_processor to Roberta"),
        (create_processor("$A", "$B $A"), True, "pair template omits, repeats or swaps"),
        (create_processor("END $A", "$A $B"), True, "around a pair"),
        (create_processor("$A END", "$A $B END"), False, "post_processor or add_eos_token"),
    ],
)
def test_gpt2_rejects_an_unsupported_post_processor(tmp_path, processor, is_classifier, message):
    write_gpt2(tmp_path, processor, is_classifier)
    with pytest.raises(ValueError, match=message):
        zoo.load(tmp_path)


@pytest.mark.parametrize("end_id", [ord("\n"), [ord("."), END_ID], 50_256, None])
def test_gpt2_tokenizer_keeps_its_end_token_for_any_eos_token_id(tmp_path, end_id):
    write_gpt2(tmp_path)
    tokenizer = read_byte_pairs(tmp_path, len(BYTE_PAIRS), end_id)
    assert (tokenizer.eos_id, tokenizer.special_tokens) == (END_ID, [END_OF_TEXT])


def read_options(directory, settings):
    write_gpt2(directory)
    update_json(directory / "generation_config.json", settings)
    tokenizer = read_byte_pairs(directory, None, END_ID)
    return read_generation_options(directory, {"num_beams": 7}, tokenizer, directory)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eos_token_id": END_ID, "max_length": 50, "min_length": 0, "use_cache": False}, {}),
        ({"temperature": 0.5, "typical_p": 0.5, "early_stopping": True, "num_beams": 1}, {}),
        ({"eos_token_id": [3, END_ID, 50_256]}, {"end_ids": [3, END_ID]}),
        ({"suppress_tokens": [4], "bad_words_ids": [[5]]}, {"suppressed_ids": [4, 5]}),
        ({"repetition_penalty": 1.2}, {"generation_defaults": '{"repetition_penalty": 1.2}'}),
        (
            {"do_sample": True, "top_p": 0.9},
            {"generation_defaults": json.dumps({"temperature": 1.0, "top_k": 50, "top_p": 0.9})},
        ),
    ],
)
def test_generation_config_gives_language_model_options(tmp_path, settings, expected):
    assert read_options(tmp_path, settings) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2},
        {"begin_suppress_tokens": [1]},
        {"bad_words_ids": [[1, 2]]},
        {"repetition_penalty": -1},
        {"min_p": 0.1, "do_sample": True},
        {"num_beam_groups": 2, "num_beams": 2},
    ],
)
def test_generation_config_rejects_an_unsupported_key_by_name(tmp_path, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        read_options(tmp_path, settings)


def test_bert_matches_added_tokens_after_normalization(tmp_path):
    write_bert(tmp_path, ["Café", "new york", "##q"], lowercase=False)
    write_modules(tmp_path, {"do_lower_case": True})
    tokenizer, text = zoo.load(tmp_path).tokenizer, "ACAFÉs NEW\nYork É aq Lake"
    expected = ["a", "Café", "[UNK]", "new york", "é", "[UNK]", "lake"]
    ids = tokenizer.encode_without_special_tokens(text)
    assert tokenizer.convert_ids_to_tokens(ids) == expected
    assert tokenizer.encode_stream([text])[:-1].tolist() == ids
    graph = create_graph_tokenizer(tokenizer)
    assert graph.encode_without_special_tokens(tf.constant([text])).to_list() == [ids]
    assert graph.words(tf.constant([text])).to_list() == [list(map(list, tokenizer.words(text)))]


@pytest.mark.parametrize(
    ("model_max_length", "max_seq_length", "expected"),
    [(16, None, 16), (1e30, None, 32), (16, 24, 24), (16, 512, 32)],
)
def test_embedder_takes_the_length_limit_of_its_tokenizer(
    tmp_path, model_max_length, max_seq_length, expected
):
    write_bert(tmp_path)
    write_modules(tmp_path, {"max_seq_length": max_seq_length})
    update_json(tmp_path / "tokenizer_config.json", {"model_max_length": model_max_length})
    assert zoo.load(zoo.save(zoo.load(tmp_path), tmp_path / "copy")).max_length == expected


def test_classifier_takes_the_length_limit_of_its_tokenizer(tmp_path):
    write_gpt2(tmp_path, is_classifier=True)
    update_json(tmp_path / "tokenizer_config.json", {"model_max_length": 16})
    assert zoo.load(zoo.save(zoo.load(tmp_path), tmp_path / "copy")).max_length == 16


def test_embedder_applies_truncate_dim(tmp_path):
    write_bert(tmp_path)
    write_modules(tmp_path, {}, ("Transformer", "Pooling", "Normalize"))
    full_vectors = zoo.load(tmp_path).embed(["a boat"])
    update_json(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 4})
    assert zoo.load(tmp_path).embed(["a boat"]) == pytest.approx(full_vectors[:, :4])


@pytest.mark.parametrize(
    ("file_name", "change", "message"),
    [
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, "normalizer to 'NFKC'"),
        ("tokenizer.json", {"post_processor": {"type": "ByteLevel"}}, "post_processor"),
        ("tokenizer_config.json", {"tokenizer_class": "XLMRobertaTokenizer"}, "tokenizer_class"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("modules.json", None, "Dense"),
    ],
)
def test_read_uri_rejects_before_the_weights_download(
    tmp_path, monkeypatch, file_name, change, message
):
    write_bert(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    write_modules(tmp_path, {}, ["Transformer", "Pooling", *([] if change else ["Dense"])])
    if change:
        update_json(tmp_path / file_name, change)
    downloads = []
    monkeypatch.setattr(
        hugging_face,
        "fetch_repository",
        lambda _, with_weights: downloads.append(with_weights) or tmp_path,
    )
    with pytest.raises(ValueError, match=message):
        zoo.load("hf://owner/name")
    assert downloads == [False]


@pytest.mark.parametrize(
    ("write", "change", "message"),
    [
        (write_bert, {"hidden_size": 20_000}, "hidden size to 20000"),
        (write_bert, {"vocab_size": 10**10}, "vocab_size to 10000000000"),
        (write_bert, {"num_hidden_layers": 100_000}, "num_layers=100000"),
        (write_bert, {"intermediate_size": 10**9}, "feedforward_width=1000000000"),
        (write_bert, {"type_vocab_size": 10**9}, "num_segments=1000000000"),
        (write_gpt2, {"n_positions": 10**9}, "max_length=1000000000"),
    ],
)
def test_load_rejects_sizes_beyond_the_weights_header(
    tmp_path, monkeypatch, write, change, message
):
    write(tmp_path)
    update_json(tmp_path / "config.json", change)
    monkeypatch.delattr(ArrayFile, "read_arrays")
    with pytest.raises(ValueError, match=message):
        zoo.load(tmp_path)


def test_read_json_rejects_deep_nesting(tmp_path):
    (tmp_path / "config.json").write_text("[" * 200_000)
    with pytest.raises(ValueError, match=r"config\.json is nested too deeply"):
        zoo.load(tmp_path)


@pytest.mark.parametrize("delay", [0, 60])
def test_fetch_leaves_no_progress_bar(tmp_path, monkeypatch, delay):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bars = []

    def download(*_, tqdm_class, **__):  # As the library does, it closes neither bar.
        bars.extend(tqdm_class(desc=name, total=9, name=name) for name in ("used", "empty"))
        bars[0].update(5)
        for bar in bars:
            bar.refresh()
        return tmp_path

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "PROGRESS_DELAY_SECONDS", delay)
    hub.fetch_repository("hf://owner/name", with_weights=True)
    output = terminal.getvalue()
    assert "empty" not in output
    assert ("used" in output) == (delay == 0)
    assert not output.rstrip("\r").rpartition("\r")[2].strip()
