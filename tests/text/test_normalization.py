"""Canonically equivalent texts give the same tokens, in Python and in a graph."""

import functools
import random
import sys
import time
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
import tokenizers

from tests.helpers.support import ROOT, get_graph_nodes
from tf_nlm.serving import tokenizers as graph_text
from tf_nlm.serving.tokenizers import normalization as graph_normalization
from tf_nlm.text import BytePairTokenizer, SpellingTokenizer, WordPieceTokenizer, WordTokenizer
from tf_nlm.text.byte_pair_tokenizer import BYTE_ALPHABET, END_OF_TEXT
from tf_nlm.text.normalization import (
    CODE_POINT_LIMIT,
    align_characters,
    get_continuation_characters,
    get_decompositions,
    normalize_nfc,
)
from tf_nlm.text.registry import deserialize_tokenizer, deserialize_tokenizers
from tf_nlm.text.word_piece_tokenizer import SPECIAL_TOKENS
from tf_nlm.zoo.importers.hub import read_json

to_nfc = functools.partial(unicodedata.normalize, "NFC")
to_nfd = functools.partial(unicodedata.normalize, "NFD")

STRINGS = tf.TensorSpec([None], tf.string)
SENTENCE = "Zwei Männer überqueren eine Brücke, Việt 한국어 が café"
TRAINERS = {
    "word": WordTokenizer.train,
    "characters": functools.partial(WordTokenizer.train, conventions="characters"),
    "spelling": SpellingTokenizer.train,
    "bpe": functools.partial(BytePairTokenizer.train, vocabulary_size=400),
    "wordpiece": functools.partial(WordPieceTokenizer.train, vocabulary_size=200, lower_case=False),
}
UNNORMALIZED = [
    "",
    to_nfd(SENTENCE),
    "\u0301a \u0344 \u0958x \u212b =\u0338 e\u0302\u0323\u0323 \u2000\u1100\u1161\u11a8\u11a8",
    SENTENCE,
]


def generate_texts(count):
    generator, decompositions = random.Random(0), get_decompositions()
    pools = [
        sorted(x for x in decompositions if not "가" <= x <= "힣"),
        sorted(parts for x, parts in decompositions.items() if not "가" <= x <= "힣"),
        sorted(get_continuation_characters()),
        "\u0300\u0301\u0302\u0304\u0307\u0308\u0313\u031b\u0323\u0327\u0328\u0338\u0345\u0f73",
        "\u1100\u1112\u1113\u1160\u1161\u1175\u1176\u11a7\u11a8\u11c2\u11c3가각힣히",
        "aeouAsαω= \n\x00\ufeff\ufffe\U0010ffff\U00030301",
    ]
    return [
        "".join(generator.choice(generator.choice(pools)) for _ in range(generator.randrange(9)))
        for _ in range(count)
    ]


def decode_strings(tensor):
    return [text.decode() for text in tensor.numpy()]


def assert_graph_matches(tokenizer, texts):
    graph = graph_text.create_graph_tokenizer(tokenizer)
    expected = [tokenizer.encode_for_encoder(text).tolist() for text in texts]
    assert graph.encode_for_encoder(tf.constant(texts)).to_list() == expected
    if getattr(tokenizer, "conventions", None) != "characters":
        expected = [list(map(list, tokenizer.words(text))) for text in texts]
        assert graph.words(tf.constant(texts)).to_list() == expected


def test_normalize_nfc_matches_unicodedata():
    decompositions = get_decompositions()
    texts = [*generate_texts(20_000), *decompositions, *decompositions.values()]
    expected = list(map(to_nfc, texts))
    assert list(map(normalize_nfc, texts)) == expected
    normalize = tf.function(graph_text.normalize_nfc, input_signature=[STRINGS], autograph=False)
    assert decode_strings(normalize(texts)) == expected
    # One text per call, since one unnormalized text disables the fast path for its whole batch.
    assert [normalize([text])[0].numpy().decode() for text in texts[:300]] == expected[:300]
    assert normalize(tf.constant([], tf.string)).shape == [0]
    operations = {
        x.op for x in get_graph_nodes(normalize.get_concrete_function().graph.as_graph_def())
    }
    assert not [name for name in operations if "UTF8" in name or "PyFunc" in name]


def test_code_point_limit_covers_the_tables():
    text = "".join(map(chr, range(CODE_POINT_LIMIT, sys.maxunicode + 1)))
    assert to_nfd(text) == text.lower() == text
    assert not any(map(unicodedata.combining, text))


def test_normalize_nfc_is_linear_on_a_long_run_of_marks():
    text = "a" + "\u0301\u0323" * 150_000
    expected = "\u1ea1" + "\u0323" * 149_999 + "\u0301" * 150_000
    start = time.process_time()
    assert normalize_nfc(text) == expected
    assert decode_strings(graph_text.normalize_nfc(tf.constant([text]))) == [expected]
    assert time.process_time() - start < 10
    text = "a" + "\u0f73\u0301\u0344\u0323" * 20 + "b"
    assert normalize_nfc(text) == to_nfc(text)


def test_align_characters_agrees_in_python_and_graph():
    assert align_characters("Bru\u0308ck", "Brück") == ([0, 1, 2, 4, 5], [1, 2, 4, 5, 6])
    texts = generate_texts(2000)
    normalized = list(map(to_nfc, texts))
    starts, ends = graph_normalization.align_characters(tf.constant(texts), tf.constant(normalized))
    expected = list(map(align_characters, texts, normalized))
    assert list(zip(starts.to_list(), ends.to_list(), strict=True)) == expected
    for text, (text_starts, text_ends) in zip(texts, expected, strict=True):
        assert text_starts == sorted(text_starts)
        assert text_ends[-1:] == [len(text)] * bool(text)


@pytest.mark.parametrize("name", TRAINERS)
def test_trained_tokenizer_encodes_nfd_like_nfc(name):
    tokenizer, decomposed = TRAINERS[name]([SENTENCE]), to_nfd(SENTENCE)
    assert TRAINERS[name]([decomposed]).get_config() == tokenizer.get_config()
    assert tokenizer.encode_without_special_tokens(
        decomposed
    ) == tokenizer.encode_without_special_tokens(SENTENCE)
    assert tokenizer.unk_id not in tokenizer.encode_without_special_tokens(decomposed)
    for encode in (tokenizer.encode_for_encoder, lambda text: tokenizer.encode_stream([text])):
        np.testing.assert_array_equal(encode(decomposed), encode(SENTENCE))
    if name != "characters":
        words = [decomposed[start:end] for _, start, end in tokenizer.words(decomposed)]
        assert words == [to_nfd(SENTENCE[start:end]) for _, start, end in tokenizer.words(SENTENCE)]
    assert_graph_matches(tokenizer, [*UNNORMALIZED, *generate_texts(200)])


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize("corpus", [SENTENCE, to_nfd(SENTENCE), "café " + to_nfd(SENTENCE)])
def test_config_without_nfc_matches_vocabulary_words(name, corpus):
    config = TRAINERS[name]([corpus], nfc=False).get_config()
    unnormalized = deserialize_tokenizer(config | {"nfc": False})
    del config["nfc"]
    tokenizer = deserialize_tokenizer(deserialize_tokenizer(config).get_config())
    stored_form = corpus.removeprefix("café ").rpartition(" ")[0]
    for text in (to_nfc(stored_form), to_nfd(stored_form)):
        expected = unnormalized.encode_for_encoder(stored_form)
        np.testing.assert_array_equal(tokenizer.encode_for_encoder(text), expected)
    assert tokenizer.encode_without_special_tokens(
        "café"
    ) == tokenizer.encode_without_special_tokens("cafe\u0301")
    if not name.endswith(("bpe", "piece")) or corpus.startswith("café"):  # They are slow to build.
        assert_graph_matches(tokenizer, UNNORMALIZED)


def test_word_tokenizer_matches_decomposed_word_in_mixed_vocabulary():
    tokenizer = WordTokenizer(["<eos>", "<unk>", "cafe\u0301", "e\u0301te\u0301", "été"])
    assert tokenizer.encode("café cafe\u0301 été e\u0301te\u0301") == [2, 2, 4, 4]
    assert_graph_matches(tokenizer, ["café cafe\u0301 été e\u0301te\u0301"])


def test_imported_config_without_nfc_keeps_its_normalizer():
    byte_pairs = BytePairTokenizer([END_OF_TEXT, *sorted(BYTE_ALPHABET)], [], ends_lines=False)
    assert byte_pairs.decode(byte_pairs.encode("e\u0301")) == "e\u0301"
    assert byte_pairs.get_separator_ids().tolist() == [byte_pairs.eos_id]
    assert SpellingTokenizer().split("e\u0301") == ["e\u0301"]
    reference = tokenizers.BertWordPieceTokenizer(lowercase=False)
    reference.train_from_iterator(["café cafe\u0301"], min_frequency=1, show_progress=False)
    vocabulary = sorted(reference.get_vocab(), key=reference.token_to_id)
    assert vocabulary[:5] == list(SPECIAL_TOKENS)
    word_pieces = WordPieceTokenizer(vocabulary, lower_case=False)
    assert (
        word_pieces.encode_without_special_tokens("café cafe\u0301")
        == reference.encode("café cafe\u0301").ids
    )


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("zoo/*/tokenizer.json")), ids=lambda x: x.parent.name
)
def test_bundled_tokenizer_normalizes_to_nfc(path):
    config = read_json(path)
    if list(config) == ["vocabulary"]:  # Word vectors.
        config["vocabulary"] += ["<eos>", "<unk>"]
    for tokenizer in deserialize_tokenizers(config).values():
        assert tokenizer.normalize_text(to_nfd(SENTENCE)) == SENTENCE
        assert not tokenizer.normalizer.decompositions
