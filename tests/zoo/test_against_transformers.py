"""Imported models, compared with the transformers library."""

import random

import numpy as np
import pytest
import tensorflow as tf
import tokenizers

from tests.helpers.checkpoints import BYTE_PAIRS, WORD_PIECES, update_json, write_modules
from tests.helpers.support import EDGE_CASE_TEXTS, fetch_hub_directory
from tf_nlm import zoo
from tf_nlm.serving.tokenizers import create_graph_tokenizer

pytestmark = pytest.mark.slow

TEXTS = ["The capital of France is [MASK].", "Angela Merkel met O'Brien's son in New York. 北京"]
PROMPTS = ["The meaning of life is", "In 1969, two men", "Hello"]


@pytest.fixture(scope="module")
def hf():
    import torch
    import transformers

    with torch.no_grad():
        yield transformers


def assert_same_logits(model, reference, tokenizer, texts, atol):
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        expected = reference(**inputs)[0].float().numpy()
        np.testing.assert_allclose(model(inputs["input_ids"].numpy()), expected, 0, atol)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("gpt2", "ForCausalLM"),
        ("distilgpt2", "ForCausalLM"),
        ("bert-base-uncased", "ForPreTraining"),
        ("bert-base-cased", "ForPreTraining"),
        ("bert-base-chinese", "ForPreTraining"),
        ("hf://dslim/bert-base-NER", "ForTokenClassification"),
        ("hf://cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification"),
    ],
)
def test_published_checkpoint_matches_transformers(hf, name, head):
    uri = name if "/" in name else zoo.info(name).imported_from
    directory, model = fetch_hub_directory(uri.removeprefix("hf://")), zoo.load(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    reference = getattr(hf, f"AutoModel{head}").from_pretrained(directory)
    assert [model.tokenizer.encode(text) for text in EDGE_CASE_TEXTS] == tokenizer(EDGE_CASE_TEXTS)[
        "input_ids"
    ]
    assert_same_logits(model, reference, tokenizer, TEXTS, 1e-3)
    if head == "ForCausalLM":
        for options in ({}, {"repetition_penalty": 1.3}):
            prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
            generated_ids = [
                reference.generate(**x, max_new_tokens=16, **options)[0] for x in prompts
            ]
            full_texts = map(
                "".join, zip(PROMPTS, model.generate(PROMPTS, 16, **options), strict=True)
            )
            assert list(full_texts) == tokenizer.batch_decode(
                generated_ids, skip_special_tokens=True
            )
    elif head == "ForTokenClassification":
        tag = hf.pipeline("ner", reference, tokenizer=tokenizer, aggregation_strategy="first")
        expected = [[(x["entity_group"], x["start"], x["end"]) for x in tag(t)] for t in TEXTS]
        assert [[entity[1:] for entity in entities] for entities in model.tag(TEXTS)] == expected
    else:
        pairs = [TEXTS, PROMPTS[:2]]
        logits = reference(**tokenizer(pairs, padding=True, return_tensors="pt"))[-1]
        if head == "ForPreTraining":
            np.testing.assert_allclose(model.follows(pairs), logits.softmax(1)[:, 0], 0, 1e-4)
        else:
            np.testing.assert_allclose(model.logits(pairs), logits, 0, 1e-3)


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 20, "vocab_size": 50_304}),
        ("GPT2ForSequenceClassification", {"activation_function": "relu", "num_labels": 3}),
        ("GPT2ForTokenClassification", {"layer_norm_epsilon": 0.1}),
        ("BertModel", {"type_vocab_size": 1}),
        ("BertForMaskedLM", {"hidden_act": "gelu_new"}),
        ("BertForSequenceClassification", {"num_labels": 3}),
        ("BertForTokenClassification", {"num_labels": 5}),
    ],
)
def test_load_reads_each_head_from_bfloat16_shards(hf, tmp_path, name, options):
    model_class = getattr(hf, name)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    reference = model_class(model_class.config_class(**sizes, **options)).eval()
    for weight in reference.parameters():
        weight.normal_(std=0.3)
    reference.bfloat16().save_pretrained(tmp_path, max_shard_size="500KB")
    source = "google-bert/bert-base-uncased" if "Bert" in name else "distilbert/distilgpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(fetch_hub_directory(source, with_weights=False))
    tokenizer.save_pretrained(tmp_path)
    assert_same_logits(zoo.load(tmp_path), reference.float(), tokenizer, TEXTS, 1e-4)


def save_gpt2(hf, directory, architecture, tokenizer_options, **options):
    import torch

    torch.manual_seed(0)
    ids = {token: index for index, token in enumerate(BYTE_PAIRS)}
    tokenizer = hf.GPT2Tokenizer(ids, [], **tokenizer_options)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    end_id = tokenizer.eos_token_id
    config = hf.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=end_id, eos_token_id=end_id, **sizes, **options
    )
    model = getattr(hf, architecture)(config).eval()
    for weight in model.parameters():
        weight.normal_(std=0.5)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def assert_same_text(hf, directory):
    reference = hf.AutoModelForCausalLM.from_pretrained(directory)
    tokenizer, expected = hf.AutoTokenizer.from_pretrained(directory), []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = reference.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(ids, skip_special_tokens=True))
    assert zoo.load(directory).generate(PROMPTS, 12) == expected
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_bos_token": True},
        {"add_bos_token": True, "add_eos_token": True, "bos_token": "<s>"},
    ],
)
@pytest.mark.parametrize("pad_token_id", [None, 256])
def test_gpt2_classifier_adds_special_tokens_to_texts_and_pairs(
    hf, tmp_path, options, pad_token_id
):
    save_gpt2(hf, tmp_path, "GPT2ForSequenceClassification", options, pad_token_id=pad_token_id)
    reference = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    tokenizer, model = hf.AutoTokenizer.from_pretrained(tmp_path), zoo.load(tmp_path)
    for texts in (["Hello"], ["Hello", " there"]):
        expected = reference(**tokenizer(*texts, return_tensors="pt")).logits
        logits = model.logits([texts[0] if len(texts) == 1 else texts])
        np.testing.assert_allclose(logits, expected, 0, 1e-4)


@pytest.mark.parametrize("bos_token", ["<|endoftext|>", "<s>"])
@pytest.mark.parametrize("layout", ["post_processor", "both_files", "vocab_file"])
def test_gpt2_prompt_follows_add_bos_token(hf, tmp_path, bos_token, layout):
    options = {"bos_token": bos_token, "add_bos_token": layout == "post_processor"}
    save_gpt2(hf, tmp_path, "GPT2LMHeadModel", options)
    if layout != "post_processor":
        update_json(tmp_path / "tokenizer_config.json", {"add_bos_token": True})
    if layout == "vocab_file":
        backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        backend.model.save(str(tmp_path))
        update_json(tmp_path / "added_tokens.json", {bos_token: backend.token_to_id(bos_token)})
        (tmp_path / "tokenizer.json").unlink()
    expected = hf.AutoTokenizer.from_pretrained(tmp_path)("Hi")["input_ids"]
    assert zoo.load(tmp_path).tokenizer.encode("Hi") == expected
    assert_same_text(hf, tmp_path)


@pytest.mark.parametrize("file_name", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": list(range(0, 257, 2))},
        {"suppress_tokens": list(range(128, 256))},
        {"bad_words_ids": [[index] for index in range(128, 257)]},
        {"repetition_penalty": 3.0, "temperature": 0.5, "top_k": 3},
        {"num_beams": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_gpt2_generation_settings_apply(hf, tmp_path, file_name, settings):
    save_gpt2(hf, tmp_path, "GPT2LMHeadModel", {})
    default_texts = zoo.load(tmp_path).generate(PROMPTS, 12)
    (tmp_path / "generation_config.json").unlink()
    update_json(tmp_path / file_name, {"eos_token_id": 256} | settings)
    assert assert_same_text(hf, tmp_path) != default_texts


@pytest.mark.parametrize(
    ("do_lower_case", "sentence_lower_case"), [(True, False), (False, False), (False, True)]
)
def test_bert_added_tokens_match_in_python_and_graph(
    hf, tmp_path, do_lower_case, sentence_lower_case
):
    ids = {token: index for index, token in enumerate(WORD_PIECES)}
    tokenizer = hf.BertTokenizer(ids, do_lower_case=do_lower_case)
    added = ["COVID", "covid-19", "Café", "new york", "中文", " on", "##q", "oat", "boat", "😀"]
    tokenizer.add_tokens(added)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[E1]", "zed"]})
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    hf.BertModel(hf.BertConfig(vocab_size=len(tokenizer) + 3, **sizes)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    if sentence_lower_case:  # What sentence-transformers does to the tokenizer.
        write_modules(tmp_path, {"do_lower_case": True})
        backend, normalizers = tokenizer.backend_tokenizer, tokenizers.normalizers
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])
    parts = [*added, *" \n\x00\x01-中文aAqsÉ\u0301", "[E1]", "[e1]", "zed", "ZED", "[SEP]", "covid"]
    parts += ["CAFE", "cafe\u0301", "New", "york", "on", "Lake", "lake"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(parts, k=generator.randrange(8))) for _ in range(2000)]
    imported = zoo.load(zoo.save(zoo.load(tmp_path), tmp_path / "copy")).tokenizer
    expected = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert list(map(imported.encode_without_special_tokens, texts)) == expected
    graph = create_graph_tokenizer(imported)
    assert graph.encode_without_special_tokens(tf.constant(texts)).to_list() == expected
    expected_words = [list(map(list, imported.words(text))) for text in texts]
    assert graph.words(tf.constant(texts)).to_list() == expected_words


def test_gpt_with_post_norm_matches_openai_gpt(hf):
    from tf_nlm.layers.weight_names import get_named_weights
    from tf_nlm.models import GPT

    config = hf.OpenAIGPTConfig(vocab_size=9, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    reference = hf.OpenAIGPTModel(config).eval()
    model = GPT(16, 1, 2, max_length=8, norm_first=False)
    model.set_vocabulary_size(9)
    values = [weight.normal_(std=0.3).numpy() for weight in reference.parameters()]
    tokens, positions, kernel, bias, *remaining = values
    query, key_value_kernel = np.split(kernel, [16], 1)
    query_bias, key_value_bias = np.split(bias, [16])
    parts = ["attention.query", "attention.key_and_value", "attention.merge", "attention_norm"]
    parts += ["widen", "narrow", "feedforward_norm"]
    weights = get_named_weights(model)
    names = [name for part in parts for name in weights if name.startswith(f"blocks.0.{part}.")]
    arrays = [tokens, positions, query, query_bias, key_value_kernel, key_value_bias, *remaining]
    for name, array in zip(
        ["embedding.embeddings", "positions.embeddings", *names], arrays, strict=True
    ):
        weights[name].assign(array)
    ids = np.array([[3, 1, 4, 1, 5]])
    expected = reference(reference.tokens_embed.weight.new_tensor(ids).long())[0]
    np.testing.assert_allclose(model(ids, model.initial_state(1))[0], expected, 0, 1e-5)
