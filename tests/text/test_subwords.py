"""The subword tokenizers against Hugging Face's own files, in Python and in a graph."""

import functools
import random

import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers.support import EDGE_CASE_TEXTS, fetch_hub_directory
from tf_nlm.preprocessing.packing import Packer
from tf_nlm.serving.tokenizers import create_graph_tokenizer
from tf_nlm.serving.tokenizers.merges import MergeTable
from tf_nlm.text import BytePairTokenizer, SpellingTokenizer, WordPieceTokenizer, WordTokenizer
from tf_nlm.text.byte_pair_tokenizer import BYTE_ALPHABET, END_OF_TEXT
from tf_nlm.text.registry import deserialize_tokenizer
from tf_nlm.zoo.importers.tokenizers import read_byte_pairs, read_word_pieces

FRAGMENTS = [
    *" \t\n\r\x00\x01\x02\x85\u00a0\u2028\u3000\ufeff\u200d\ufffd",
    *"'’\".,-—#|_~^XY10aséİßΣ中。かँ३😀한\u0301",
    *["  ", "'s", "'ll", "'S", " the", "ing", "aaaaa", "!!!!!", "x" * 101, "\ufffe", "\U000e0041"],
    *["<|endoftext|>", "[MASK]", "[SEP]", "[mask]", "<unk>", "<eos>", "U.S."],
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=20).map(
    "".join
)
PRETRAINED_LOADERS = {
    "distilbert/distilgpt2": lambda directory: read_byte_pairs(directory, 50_257, 50_256),
    "google-bert/bert-base-uncased": lambda directory: read_word_pieces(directory, 30_522),
    "google-bert/bert-base-cased": lambda directory: read_word_pieces(directory, 28_996),
}
WORD_TOKENIZER_FACTORIES = {
    "natural": lambda: WordTokenizer.train(EDGE_CASE_TEXTS),
    "spaces": lambda: WordTokenizer.train(EDGE_CASE_TEXTS, conventions="spaces"),
    "spelling": lambda: SpellingTokenizer.train(["U.S. 's 中"], 9, "spaces", max_characters=7),
}


@functools.cache
def get_tokenizer(name):
    if name in WORD_TOKENIZER_FACTORIES:
        return WORD_TOKENIZER_FACTORIES[name]()
    return PRETRAINED_LOADERS[name](fetch_hub_directory(name, with_weights=False))


@functools.cache
def trace_tokenizer(name):
    graph = create_graph_tokenizer(get_tokenizer(name))

    def run_tokenizer(texts):
        return (
            graph.encode_for_encoder(texts),
            graph.words(texts),
            graph.decode(graph.encode_without_special_tokens(texts)),
        )

    return tf.function(
        run_tokenizer, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False
    )


@functools.cache
def get_reference_tokenizer(name):
    return tokenizers.Tokenizer.from_file(str(fetch_hub_directory(name, False) / "tokenizer.json"))


@pytest.mark.network
@pytest.mark.parametrize("name", PRETRAINED_LOADERS)
@given(TEXTS)
def test_encode_matches_reference_tokenizer(name, text):
    assert get_tokenizer(name).encode(text) == get_reference_tokenizer(name).encode(text).ids


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=pytest.mark.network) for x in PRETRAINED_LOADERS),
        *WORD_TOKENIZER_FACTORIES,
    ],
)
@settings(max_examples=60)
@given(st.lists(TEXTS, max_size=8))
@example(EDGE_CASE_TEXTS)
@example([""])
def test_graph_tokenizer_matches_python(name, texts):
    tokenizer = get_tokenizer(name)
    ids, words, decoded = trace_tokenizer(name)(tf.constant(texts, tf.string))
    assert ids.to_list() == [tokenizer.encode_for_encoder(text).tolist() for text in texts]
    assert words.to_list() == [list(map(list, tokenizer.words(text))) for text in texts]
    expected = [tokenizer.decode(tokenizer.encode_without_special_tokens(text)) for text in texts]
    assert [row.decode() for row in decoded.numpy()] == expected


@pytest.mark.network
@given(TEXTS)
def test_byte_pair_decode_and_decode_stream_round_trip(text):
    tokenizer = get_tokenizer("distilbert/distilgpt2")
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == "".join(tokenizer.decode_stream(ids)) == text


@pytest.mark.network
def test_decode_replaces_incomplete_utf8_sequence():
    tokenizer = get_tokenizer("distilbert/distilgpt2")
    ids = tokenizer.encode("a😀")[:-1]
    assert tokenizer.decode(ids) == "a\ufffd"
    assert (
        create_graph_tokenizer(tokenizer).decode(tf.ragged.constant([ids])).numpy()[0].decode()
        == "a\ufffd"
    )


@pytest.mark.parametrize(("kind", "size"), [(BytePairTokenizer, 290), (WordPieceTokenizer, 70)])
def test_train_builds_deterministic_vocabulary(lines, kind, size):
    tokenizer = kind.train(lines, size)
    assert tokenizer.vocabulary_size == size
    assert len(tokenizer.encode_without_special_tokens("The old man")) < 7
    assert tokenizer.decode(tokenizer.encode("a dog sleeps.")) == "a dog sleeps."
    assert all(kind.train(lines, size).get_config() == tokenizer.get_config() for _ in range(5))
    assert deserialize_tokenizer(tokenizer.get_config()).encode(lines[1]) == tokenizer.encode(
        lines[1]
    )
    with pytest.raises(ValueError, match="vocabulary_size"):
        kind.train(lines, 10)


def merge_in_graph(table, tokenizer, words):
    ids = [tokenizer.byte_ids[byte] for word in words for byte in word.encode()]
    piece_ids = np.repeat(np.arange(len(words), dtype=np.int32), list(map(len, words)))
    return table.merge(tf.constant(ids), tf.constant(piece_ids))[0].numpy().tolist()


@pytest.mark.parametrize("seed", range(8))
def test_graph_merges_match_the_library_on_random_merge_lists(seed):
    generator = random.Random(seed)
    tokens, merges = list("abc"[: 2 + seed % 2]), []
    while len(merges) < 60:
        first, second = generator.choices(tokens, [1 / len(x) ** 2 for x in tokens], k=2)
        if first + second not in tokens:
            tokens.append(first + second)
            merges.append(f"{first} {second}")
    tokenizer = BytePairTokenizer(
        list(dict.fromkeys([END_OF_TEXT, *BYTE_ALPHABET, *tokens])), merges
    )
    words = ["".join(generator.choices(tokens, k=count)) for count in [*range(1, 40), 2000]]
    expected = [
        token_id for word in words for token_id in tokenizer.encode_without_special_tokens(word)
    ]
    assert merge_in_graph(MergeTable(tokenizer), tokenizer, words) == expected


def test_graph_merges_defer_run_until_first_token_is_merged():
    merges = ["x y", "y H", "H A", "HA HA"]  # The first "HA" is merged an iteration late.
    vocabulary = [END_OF_TEXT, *BYTE_ALPHABET, *(merge.replace(" ", "") for merge in merges)]
    tokenizer = BytePairTokenizer(vocabulary, merges)
    ids = merge_in_graph(MergeTable(tokenizer), tokenizer, ["xyHAHAHAHA"])
    assert (
        tokenizer.convert_ids_to_tokens(ids)
        == tokenizer.tokenize("xyHAHAHAHA")
        == ["xy", "HAHA", "HAHA"]
    )


def test_graph_merges_need_few_iterations_for_one_long_word(monkeypatch):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijkl", k=6)) for _ in range(3000)]
    tokenizer, word = BytePairTokenizer.train(words, 2000), "".join(words)
    table, calls = MergeTable(tokenizer), []
    merge_pairs = table._merge_pairs
    monkeypatch.setattr(table, "_merge_pairs", lambda *x: calls.append(1) or merge_pairs(*x))
    assert merge_in_graph(table, tokenizer, [word]) == tokenizer.encode_without_special_tokens(word)
    assert 0 < len(calls) < 60  # One iteration for each rank would be over a thousand.


@given(st.integers(0, 200), st.integers(3, 40))
def test_packer_windows_fit_and_cover_each_token_once(word_count, max_length):
    tokenizer = WordTokenizer(["<eos>", "<unk>", *map(str, range(200))])
    windows = Packer(tokenizer, max_length, False).encode([" ".join(map(str, range(word_count)))])
    assert max(len(window.ids) for window in windows) <= max_length
    owned_ids = [
        window.ids[np.array(window.owned_tokens, int) + window.position_offset]
        for window in windows
    ]
    np.testing.assert_array_equal(np.concatenate(owned_ids), np.arange(word_count) + 2)


@pytest.mark.network
def test_packer_pair_matches_reference_and_splits_past_max_length():
    name, pair = "google-bert/bert-base-uncased", ("Who won?", "Nobody did.")
    (window,) = Packer(get_tokenizer(name), 10, False).encode([pair])
    expected = get_reference_tokenizer(name).encode(*pair)
    assert window.ids.tolist() == expected.ids
    assert window.second_segment_start == expected.type_ids.index(1)
    windows = Packer(get_tokenizer(name), 8, False).encode([pair])
    assert len(windows) > 1
    assert max(len(window.ids) for window in windows) <= 8
