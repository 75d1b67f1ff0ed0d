"""Long texts and pairs: the windows in Python and in a graph, and `truncation`."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import BertProcessing

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import scale_weights
from tf_nlm import models, tasks
from tf_nlm.preprocessing.packing import Packer, collate_windows
from tf_nlm.serving.windows import Windows
from tf_nlm.tasks.text_task import DEFAULT_WINDOW_LENGTH
from tf_nlm.text import WordPieceTokenizer
from tf_nlm.text.word_piece_tokenizer import SPECIAL_TOKENS

TOKENIZER = WordPieceTokenizer([*SPECIAL_TOKENS, *map(str, range(400))])
LENGTHS = st.integers(0, 120)
LONG_TEXT = " ".join(tiny.LINES * 6)


def create_pair(first_length, second_length):
    first = " ".join(map(str, range(first_length)))
    second = " ".join(map(str, range(200, 200 + second_length)))
    return first, second


@given(LENGTHS, LENGTHS, st.integers(5, 60))
def test_pair_windows_own_each_token_once(first_length, second_length, max_length):
    pair = create_pair(first_length, second_length)
    rows = Packer(TOKENIZER, max_length, truncation=False).encode([pair])
    first = [row.ids[i + row.position_offset] for row in rows for i in row.owned_tokens]
    second = [
        row.ids[i + row.second_position_offset] for row in rows for i in row.second_owned_tokens
    ]
    assert [first, second] == list(map(TOKENIZER.encode_without_special_tokens, pair))
    assert max(len(row.ids) for row in rows) <= max_length
    assert (len(rows) == 1) == (first_length + second_length + 3 <= max_length)
    shorter = min(first, second, key=len)
    if len(shorter) <= (max_length - 3) * 3 // 4:
        assert all(set(shorter) <= set(row.ids) for row in rows)


@given(LENGTHS, LENGTHS, st.integers(5, 60), st.booleans())
def test_truncation_matches_tokenizers_library(first_length, second_length, max_length, is_pair):
    reference = TOKENIZER.create_backend()
    reference.post_processor = BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    reference.enable_truncation(max_length)
    texts = create_pair(first_length, second_length)[: 1 + is_pair]
    expected = reference.encode(*texts)
    rows = Packer(TOKENIZER, max_length, truncation=True).encode([texts if is_pair else texts[0]])
    assert collate_windows(rows)["ids"].tolist() == [expected.ids]
    assert collate_windows(rows)["segments"].tolist() == [expected.type_ids]


@functools.cache
def trace_windows(truncation):
    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None], tf.int32)] * 2)
    def collate(first, second):
        windows = Windows(Packer(TOKENIZER, 27, truncation), first, second)
        return windows.collate(tf.range(tf.size(windows.lengths)))

    return collate


@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3), st.booleans())
def test_graph_windows_match_python(lengths, truncation):
    pairs = [create_pair(*pair_lengths) for pair_lengths in lengths]
    expected = collate_windows(Packer(TOKENIZER, 27, truncation).encode(pairs))
    ids = [
        [TOKENIZER.encode_without_special_tokens(pair[side]) for pair in pairs] for side in (0, 1)
    ]
    actual = trace_windows(truncation)(*(tf.ragged.constant(x, tf.int32, 1) for x in ids))
    actual["ids"] = tf.where(actual["padding_mask"], actual["ids"], 0)
    np.testing.assert_equal({name: x.numpy() for name, x in actual.items()}, expected)


def create_bert():
    network = models.BERT(max_length=32, **tiny.TRANSFORMER_OPTIONS)
    return network, WordPieceTokenizer.train(tiny.LINES, 100)


def test_truncation_equals_the_first_tokens_in_python_and_export(tmp_path):
    network, tokenizer = create_bert()
    tagger = scale_weights(tasks.Tagger(network, ["O", "B-PER", "I-PER"], tokenizer), 3)
    prefix = LONG_TEXT[: tokenizer.words(LONG_TEXT)[30].start]
    assert len(tokenizer.encode(prefix)) == 32
    np.testing.assert_array_equal(tagger.embed([LONG_TEXT], True), tagger.embed([prefix]))
    assert np.abs(tagger.embed([LONG_TEXT]) - tagger.embed([prefix])).max() > 1e-3
    (entities,) = tagger.tag([prefix])
    assert tagger.tag([LONG_TEXT], truncation=True) == [entities] != [[]]
    served = tf.saved_model.load(tf_nlm.serving.export(tagger, tmp_path, truncation=True))
    outputs = served.signatures["serving_default"](tf.constant([LONG_TEXT, "Bob"]))
    assert outputs["ends"][0, : outputs["count"][0]].numpy().tolist() == [x.end for x in entities]


def test_fill_mask_keeps_mask_order_in_long_pair():
    model = scale_weights(tasks.MaskedLanguageModel(*create_bert()), 3)
    pair = f"[MASK] {LONG_TEXT} [MASK]", "Bob saw [MASK]"
    (candidates,) = model.fill_mask([pair], top_k=1)
    assert [candidate.mask for candidate in candidates] == [0, 1, 2]
    # The first window is the truncated pair, and owns the first mask of each text.
    (truncated,) = model.fill_mask([pair], top_k=1, truncation=True)
    expected = [candidate.probability for candidate in truncated]
    assert [x.probability for x in candidates[::2]] == pytest.approx(expected, rel=1e-5)


def test_network_without_max_length_is_windowed_and_never_truncated():
    model, _ = tiny.embedder()
    text = "Bob " * (2 * DEFAULT_WINDOW_LENGTH)
    rows = model.create_packer(truncation=True).encode([text])
    assert max(len(row.ids) for row in rows) == DEFAULT_WINDOW_LENGTH
    assert len(model.embed_tokens([text], truncation=True)[0]) == 2 * DEFAULT_WINDOW_LENGTH
