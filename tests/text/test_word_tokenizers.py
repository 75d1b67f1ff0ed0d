import time

import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

import tf_nlm
from tf_nlm.serving.tokenizers import create_graph_tokenizer
from tf_nlm.text import WordTokenizer
from tf_nlm.text.pretokenizers import PRETOKENIZERS, SENTENCE_SPLIT_RULES, apply_rules

FRAGMENTS = [
    *" \t\n\r\x00\x01\x1c\x85\u00a0\u2028\u3000\ufeff\u200d'’\".,:-—/\\%$£<>()N10aZséİß中。かँ३😀",
    *["  ", "n't", "'s", "<unk>", "<eos>", "<|endoftext|>", "U.S.", "cannot", "x" * 300],
]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (
            "The company didn't say, Monday, why sales fell 12%.",
            "the company did n't say monday why sales fell N N",
        ),
        ("“It’s $5.2 million,” said Mr. O'Brien.", "it 's $ N million said mr. o'brien"),
        (
            "IBM Corp.'s U.S. workers' pay (1,250,000 at 10:30) cannot rise!",
            "ibm corp. 's u.s. workers ' pay N at N can not rise",
        ),
        (
            "A 'good' 30-year bond -- up 3/4 in the '80s... or -0.5?",
            "a good 30-year bond up N in the '80s or N",
        ),
        ("AT&T won't sell. They'd wait.", "at&t wo n't sell they 'd wait"),
        ("a zyzzyva", "a <unk>"),
    ],
)
def test_treebank_rules_normalize_english(rnnlm, text, tokens):
    assert rnnlm.tokenizer.tokenize(text) == tokens.split()


@pytest.mark.dataset
def test_treebank_rules_preserve_preprocessed_text(rnnlm):
    for split in ("train", "valid", "test"):
        for line in tf_nlm.data.load("ptb", split):
            assert rnnlm.tokenizer.tokenize(line) == line.split()


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        (
            'Zoë didn\'t pay $1,250.50 (12%) for "well-known" 3.14!',
            'Zoë didn\'t pay $ 1,250.50 ( 12 % ) for " well-known " 3.14 !',
        ),
        ("我有3个iPhone，很好。", "我 有 3 个 iPhone ， 很 好 。"),
        ("नमस्ते, мир: 안녕 and/or -- so...", "नमस्ते , мир : 안녕 and/or -- so ..."),
    ],
)
def test_natural_rules_keep_case_digits_and_punctuation(text, tokens):
    tokenizer = WordTokenizer.train([text])
    assert tokenizer.tokenize(text) == tokens.split()
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_train_keeps_most_frequent_words():
    assert WordTokenizer.train(["c b b a a a <unk>"], vocabulary_size=4).vocabulary == (
        "<eos>",
        "<unk>",
        "a",
        "b",
    )
    assert WordTokenizer.train(["c b b"], min_count=2).vocabulary[2:] == ("b",)


@pytest.mark.parametrize("conventions", PRETOKENIZERS)
@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=25).map("".join)
)
@example("")
@example("a <eos> b")
def test_graph_tokenizer_matches_python(conventions, text):
    tokenizer = WordTokenizer.train([text, "a u.s."], conventions=conventions)
    graph, texts = create_graph_tokenizer(tokenizer), [text, text[::-1], text + "."]
    ids = graph.encode_without_special_tokens(tf.constant(texts))
    assert ids.to_list() == [tokenizer.encode(sample) for sample in texts]
    assert [row.decode() for row in graph.decode(ids).numpy()] == list(
        map(tokenizer.decode, ids.to_list())
    )
    assert tokenizer.eos_id not in ids.values.numpy()


@pytest.mark.parametrize("conventions", PRETOKENIZERS)
@pytest.mark.parametrize("piece", ["1", "1.", "1,", "a-", '" ', "'", " ", "a"])
def test_encode_and_decode_take_linear_time(conventions, piece):
    tokenizer = WordTokenizer.train(["a"], conventions=conventions)
    start = time.process_time()
    tokenizer.decode(tokenizer.encode(piece * 100_000 + "x"))
    assert time.process_time() - start < 10  # A tenth of a second when linear, minutes when not.


@pytest.mark.parametrize("piece", ["!", "?!", "。", "！”", ".", "aa.", "! ", '"'])
def test_sentence_splitting_is_linear(piece):
    text = piece * 200_000
    start = time.process_time()
    assert apply_rules(SENTENCE_SPLIT_RULES, text).replace("\n", "") == text.strip()
    assert time.process_time() - start < 10


def test_sentence_splitting_splits_after_last_punctuation_mark():
    sentences = apply_rules(
        SENTENCE_SPLIT_RULES, "What?!” He left... Why?? no。。」 好！？是"
    ).split("\n")
    assert sentences == ["What?!”", "He left...", "Why?? no。。」", "好！？", "是"]


def test_any_case_lowers_non_ascii_letters():
    words = ["über", "москва", "οδος", "σε", "i\u0307stanbul", "Élan", "élan"]
    tokenizer = WordTokenizer(["<eos>", "<unk>", *words], "any_case")
    text = "Über МОСКВА ΟΔΟΣ ΣΕ İstanbul Élan ÉLAN U\u0308BER"
    assert tokenizer.tokenize(text) == [*words, "über"]
    assert create_graph_tokenizer(tokenizer).encode_without_special_tokens(
        tf.constant([text])
    ).to_list() == [tokenizer.encode(text)]


def test_treebank_and_letters_lower_only_ascii_letters():
    assert PRETOKENIZERS["treebank"].words("ÜBER İt") == ["Über", "İt"]
    assert PRETOKENIZERS["letters"].words("ÜBER İt") == ["ber", "t"]


def test_word_tokenizer_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="no words"):
        WordTokenizer.train([" "])
    with pytest.raises(ValueError, match="repeats 'a'"):
        WordTokenizer(["<eos>", "<unk>", "a", "a"])
    with pytest.raises(ValueError, match="id -1 is outside"):
        WordTokenizer.train(["a"]).decode([-1])
