"""The contract of every encoder under `Classifier` and `Tagger`."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import (
    NAMES,
    assert_builtin_ops,
    create_classification_examples,
    create_tagging_examples,
    evaluate,
)
from tf_nlm import models, tasks, text
from tf_nlm.metrics.entities import EntityF1, TagScheme

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SENTENCES, SENTENCE_TAGS = zip(*create_tagging_examples(96), strict=True)
REVIEWS, REVIEW_LABELS = zip(*create_classification_examples(96), strict=True)
CORPUS = [*REVIEWS, *map(" ".join, SENTENCES)]
TRANSFORMER_OPTIONS = {"width": 24, "num_layers": 1, "num_heads": 2, "max_length": 40}
ENCODERS = {
    "bag": lambda: (models.BagOfWords(8), text.WordTokenizer.train(CORPUS)),
    "birnn": lambda: (
        models.BiRNN("lstm", 8, embedding_width=8, character_width=4, filters=[0, 8]),
        text.SpellingTokenizer.train(CORPUS),
    ),
    "elmo": lambda: (
        models.ELMo(12, 16, 1, 4, [8, 16], num_highways=1, dropout=0.0),
        text.SpellingTokenizer.train(CORPUS),
    ),
    "rnn": lambda: (models.RNN("lstm", 16), text.WordTokenizer.train(CORPUS)),
    "gpt": lambda: (models.GPT(**TRANSFORMER_OPTIONS), text.BytePairTokenizer.train(CORPUS, 400)),
    "bert": lambda: (
        models.BERT(**TRANSFORMER_OPTIONS),
        text.WordPieceTokenizer.train(CORPUS, 200),
    ),
}
EDGE_CASE_TEXTS = ["", " ", "Ann Lee left Rome.", "Zoë\tsaid  你好 😀 in Oslo"]


def parametrize_encoders(*fast_names):
    marks = {name: [] if name in fast_names else [pytest.mark.slow] for name in ENCODERS}
    return pytest.mark.parametrize("name", [pytest.param(k, marks=x) for k, x in marks.items()])


def train_model(task, name, labels, *data):
    network, tokenizer = ENCODERS[name]()
    model = task(network, labels, tokenizer, dropout=0.0)
    model.compile(keras.optimizers.Adam(0.02 if name in ("bag", "birnn", "rnn") else 0.007))
    model.fit(model.dataset(*data, batch_size=8), epochs=12, verbose=0)
    return model


def save_and_reload(model, directory):
    model.save(directory / "model.keras")
    yield keras.saving.load_model(directory / "model.keras")
    yield tf_nlm.zoo.load(tf_nlm.zoo.save(model, directory / "folder"))


@parametrize_encoders(*ENCODERS)
def test_embeddings_are_independent_of_batching(name):
    model = tasks.Embedder(*ENCODERS[name]())
    texts = [*EDGE_CASE_TEXTS, "good " * 70]
    vectors, token_vectors = model.embed(texts), model.embed_tokens(texts)
    assert np.isfinite(vectors).all()
    assert model.embed([]).shape == (0, vectors.shape[1])
    for single_text, vector, tokens in zip(texts, vectors, token_vectors, strict=True):
        np.testing.assert_allclose(model.embed([single_text])[0], vector, atol=1e-5)
        np.testing.assert_allclose(model.embed_tokens([single_text])[0], tokens, atol=1e-5)
        assert len(tokens) == len(model.tokenizer.encode_without_special_tokens(single_text))
    assert np.abs(model.embed(["good " * 70 + "bad"])[0] - vectors[-1]).max() > 1e-5
    assert len(model.function_cache) == 2  # Each is one trace.


@parametrize_encoders("bag", "gpt")
def test_classifier_learns_saves_and_exports(name, tmp_path, serve):
    model = train_model(tasks.Classifier, name, ["bad", "good"], REVIEWS, REVIEW_LABELS)
    assert model.measure(REVIEWS, REVIEW_LABELS).accuracy == 1
    assert evaluate(model, model.dataset(REVIEWS, REVIEW_LABELS, shuffle=False))["accuracy"] == 1
    texts = [*EDGE_CASE_TEXTS, *REVIEWS[:4]]
    for loaded in save_and_reload(model, tmp_path):
        np.testing.assert_array_equal(loaded.logits(texts), model.logits(texts))
        assert loaded.classify(texts)[4:] == list(REVIEW_LABELS[:4])
    export = tf_nlm.serving.export(model, tmp_path / "export")
    assert_builtin_ops(export)
    result = serve(export, "serving_default", texts)
    assert result["label"] == model.classify(texts)
    np.testing.assert_allclose(np.float32(result["logits"]), model.logits(texts).ravel(), atol=1e-4)
    served, pairs = tf.saved_model.load(export), [("the film", "was dull"), ("", "fine")]
    first, second = map(tf.constant, zip(*pairs, strict=True))
    probabilities = served.signatures["pair"](text=first, second=second)["probabilities"]
    np.testing.assert_allclose(probabilities, model.probabilities(pairs), atol=1e-5)
    assert served.signatures["serving_default"](tf.constant([], tf.string))["label"].shape == [0]


@parametrize_encoders("birnn", "bert")
def test_tagger_learns_saves_and_exports(name, tmp_path, serve):
    model = train_model(tasks.Tagger, name, TAGS, SENTENCES, SENTENCE_TAGS)
    assert model.measure(SENTENCES, SENTENCE_TAGS).f1 == 1
    assert evaluate(model, model.dataset(SENTENCES, SENTENCE_TAGS))["f1"] == 1
    actual = model.tag(["Then Ann Lee left Rome ."])[0]
    assert actual == [("Ann Lee", "PER", 5, 12), ("Rome", "LOC", 18, 22)]
    for loaded in save_and_reload(model, tmp_path):
        assert loaded.tag(EDGE_CASE_TEXTS) == model.tag(EDGE_CASE_TEXTS)
    export = tf_nlm.serving.export(model, tmp_path / "export", max_results=8, max_text_bytes=999)
    assert_builtin_ops(export)
    result = serve(export, "serving_default", [*EDGE_CASE_TEXTS, "x " * 500, "Bob saw Oslo . " * 9])
    assert result["status"] == ["ok"] * 4 + ["longer than 999 bytes", "more than 8 entities"]
    fields = (np.reshape(result[key], (6, 8)) for key in ("labels", "starts", "ends"))
    for entities, count, *row in zip(
        [*model.tag(EDGE_CASE_TEXTS), [], []], result["count"], *fields, strict=True
    ):
        served = list(zip(*row, strict=True))[: int(count)]
        assert served == [(x.label, str(x.start), str(x.end)) for x in entities]


def test_tagger_covers_text_longer_than_max_length():
    network, tokenizer = ENCODERS["bag"]()
    model = tasks.Tagger(network, TAGS, tokenizer)
    long_text = " ".join(NAMES["PER"] * 9)
    expected = model.tag([long_text])
    model.max_length = 10
    assert model.tag([long_text]) == expected
    assert expected[0][-1].end > 0.9 * len(long_text)


@pytest.mark.parametrize("frozen", [False, True])
@parametrize_encoders("elmo")
def test_pretrained_encoder_is_copied_and_can_be_frozen(name, frozen):
    source = tasks.Embedder(*ENCODERS[name]())
    before = source.get_weights()
    model = tasks.Classifier(source, ["bad", "good"], frozen=frozen, recurrent_width=4)
    np.testing.assert_equal(model.network.get_weights(), before)
    model.fit(model.dataset(REVIEWS[:8], [0, 1] * 4), verbose=0)
    np.testing.assert_equal(source.get_weights(), before)
    pairs = zip(model.network.weights, before, strict=True)
    changed = {weight.name for weight, old_value in pairs if not np.array_equal(weight, old_value)}
    always_trainable = {"shares", "scale"} if name == "elmo" else set()
    assert changed >= always_trainable
    assert bool(changed - always_trainable) != frozen, changed


@pytest.mark.parametrize(
    "tags",
    [
        "B-A I-A B-A O B-B B-A",
        "I-A I-A B-A O I-B I-A",
        "B-A E-A S-A O S-B S-A",
        "B-A L-A U-A O U-B U-A",
    ],
)
def test_tag_schemes_mark_same_entities(tags):
    names = sorted(set(tags.split()))
    indices = [names.index(tag) for tag in tags.split()]
    expected = [("A", 0, 1), ("A", 2, 2), ("B", 4, 4), ("A", 5, 5)]
    assert TagScheme(names).find_spans([indices, [], indices]) == [expected, [], expected]


def test_strict_decoding_finds_most_probable_valid_sequence():
    logits, lengths = np.random.default_rng(0).normal(size=(12, 4, 5)).astype("f"), [0, 1, 3, 4] * 3
    predicted = TagScheme(TAGS, strict=True).decode(logits, np.arange(4) < np.c_[lengths]).numpy()
    assert (predicted[3::4] != logits[3::4].argmax(-1)).any()
    for row, length, scores in zip(predicted, lengths, logits, strict=True):
        all_sequences = itertools.product(range(5), repeat=length)
        allowed = [
            x
            for x in all_sequences
            if all(b in (0, 1, 3) or a in (b - 1, b) for a, b in itertools.pairwise((0, *x)))
        ]
        best = max(allowed, key=lambda tags: scores[range(length), tags].sum())
        assert row.tolist() == [*best, *[-1] * (4 - length)]


def test_entity_f1_counts_whole_entities():
    random = np.random.default_rng(0)
    true_tags = random.integers(5, size=(30, 9))
    predicted = np.where(
        random.random(true_tags.shape) < 0.2, random.integers(5, size=true_tags.shape), true_tags
    )
    true_tags[:, 7:] = -100
    metric = EntityF1(TAGS)
    metric.update_state(true_tags, np.eye(5)[predicted])
    true_spans, predicted_spans = (
        {
            (row, *span)
            for row, spans in enumerate(TagScheme(TAGS).find_spans(x[:, :7]))
            for span in spans
        }
        for x in (true_tags, predicted)
    )
    assert (
        0.5
        < float(metric.result())
        == pytest.approx(
            2 * len(true_spans & predicted_spans) / (len(true_spans) + len(predicted_spans))
        )
    )


def test_loaded_transformer_uses_fine_tuning_learning_rate(tmp_path):
    network, tokenizer = ENCODERS["gpt"]()
    new_model = tasks.LanguageModel(network, tokenizer)
    loaded = tf_nlm.zoo.load(tf_nlm.zoo.save(new_model, tmp_path / "folder"))
    classifiers = [tasks.Classifier(loaded, [0, 1], frozen=frozen) for frozen in (False, True)]
    for model, learning_rate in zip(
        [new_model, loaded, *classifiers], [1e-3, 5e-5, 5e-5, 1e-3], strict=True
    ):
        model.compile(optimizer="adam")
        assert float(model.optimizer.learning_rate) == pytest.approx(learning_rate)


def test_invalid_input_raises_descriptive_error(rnnlm):
    network, tokenizer = ENCODERS["bag"]()
    model = tasks.Classifier(network, ["bad", "good"], tokenizer)
    with pytest.raises(ValueError, match="did you mean 'good'"):
        model.dataset(["a"], ["goood"])
    with pytest.raises(ValueError, match="2 texts, but labels for 1"):
        model.dataset(["a", "b"], ["good"])
    with pytest.raises(TypeError, match="put one text in a list"):
        model.classify("a film")
    with pytest.raises(TypeError, match="neither a string nor a pair"):
        model.classify([None])
    tagger = tasks.Tagger(model, TAGS)
    with pytest.raises(ValueError, match="has 2 words, but 1 tags"):
        tagger.dataset([["a", "b"]], [["O"]])
    with pytest.raises(ValueError, match="no tag for 'ORG'"):
        tagger.dataset([["a"]], [["B-ORG"]])
    with pytest.raises(ValueError, match="cannot be located"):
        tasks.Tagger(rnnlm, TAGS)
    with pytest.raises(ValueError, match="needs a SpellingTokenizer"):
        tasks.Embedder(ENCODERS["elmo"]()[0], tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elmo", "gpt", "bert"])
@pytest.mark.parametrize("mode", ["xla", "mixed_bfloat16"])
def test_tagger_trains_under_xla_and_in_mixed_precision(name, mode):
    keras.config.set_dtype_policy("float32" if mode == "xla" else mode)
    try:
        network, tokenizer = ENCODERS[name]()
        model = tasks.Tagger(network, TAGS, tokenizer)
    finally:
        keras.config.set_dtype_policy("float32")
    model.compile(keras.optimizers.Adam(0.01), jit_compile=mode == "xla")
    dataset = model.dataset(SENTENCES[:16], SENTENCE_TAGS[:16], shuffle=False)
    losses = model.fit(dataset, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert len(model.tag(EDGE_CASE_TEXTS)) == len(EDGE_CASE_TEXTS)
