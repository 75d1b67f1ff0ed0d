"""Labels, `class_weight`, and the order of `predict`."""

from collections import Counter

import keras
import numpy as np
import pytest

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import scale_weights
from tf_nlm import models, tasks
from tf_nlm.preprocessing.labels import LabelIndex, check_are_classes

TOKENIZER = tf_nlm.text.WordTokenizer.train(tiny.LINES)


def create_classifier(labels):
    return tasks.Classifier(models.BagOfWords(4), labels, TOKENIZER, dropout=0.0)


@pytest.mark.parametrize(
    ("labels", "label", "expected"),
    [
        ([False, True], True, 1),
        ([True, False], 1, 0),
        ([0, 1], np.True_, 1),
        ([1, 2], 1.0, 0),
        (["2.0", "1.0"], 1, 1),
        (["1", "1.0"], "1.0", 1),
        (["bad", "good"], np.float32(1), 1),
        (["bad", "good"], "GOOD", 1),
        (["a", "A"], b"A", 1),
    ],
)
def test_label_index_finds_equivalent_values(labels, label, expected):
    assert LabelIndex(labels).find(label) == expected


def test_classifier_keeps_label_types_through_save(tmp_path):
    assert create_classifier(np.float32([2, 1])).labels == (2, 1)
    model = tf_nlm.zoo.load(tf_nlm.zoo.save(create_classifier([False, True]), tmp_path / "model"))
    assert type(model.classify(["Bob"])[0]) is bool
    assert model.measure(["Bob", "Bob"], [True, False]).accuracy == 0.5


@pytest.mark.parametrize(
    ("label", "cause"),
    [(0.5, "regression"), ([0, 1], "multi-label"), (np.nan, "nan"), (None, "None")],
)
def test_classifier_rejects_labels_that_are_not_classes(label, cause):
    with pytest.raises(ValueError, match=cause):
        create_classifier([label, 2])
    with pytest.raises(ValueError, match=cause):
        create_classifier([0, 1]).dataset(["Bob"], [label])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["6,9,27", "3"], "list of labels"),
        (["joy|love", "joy"], "list of labels"),
        (["['a', 'b']", "['c']"], "list of labels"),
        (["3.938", "5"], "score"),
        ([str(price) for price in range(200)], "score"),
        (["1,000", "1", "-1"], None),
        (["Paris, France", "Lyon, France", "v1.5", "[other]"], None),
    ],
)
def test_check_are_classes_names_scores_and_lists(labels, cause):
    if cause is None:
        assert check_are_classes(Counter(labels)) is None
    else:
        with pytest.raises(ValueError, match=cause):
            check_are_classes(Counter(labels))


def test_train_takes_scores_as_classes_only_if_they_are_listed(tmp_path):
    options = {"train": [("Bob", "0.5"), ("Rome", "1.5")] * 4, "quiet": True}
    with pytest.raises(ValueError, match=r"'0\.5' is a score.*task\.labels"):
        tf_nlm.training.train("bilstm-sst2", tmp_path / "out", **options)
    overrides = {"task.labels": ["0.5", "1.5"], "epochs": 1}
    manifest = tf_nlm.training.train(
        "bilstm-sst2", tmp_path / "out", overrides=overrides, **options
    )
    assert manifest.task["labels"] == ["0.5", "1.5"]


def measure_training_loss(model, dataset, **options):
    return model.fit(dataset, verbose=0, **options).history["loss"][0]


def test_classifier_class_weight_is_keyed_by_label():
    model, labels = create_classifier([1, 2]), [1, 2, 2]
    model.compile(keras.optimizers.SGD(0.0))
    dataset = model.dataset(tiny.LINES[:3], labels)
    losses = -np.log(model.probabilities(tiny.LINES[:3])[range(3), [0, 1, 1]])
    weighted = measure_training_loss(model, dataset, class_weight={1: 1, 2: 9})
    assert weighted == pytest.approx(np.mean(losses * [1, 9, 9]), rel=1e-5)
    assert measure_training_loss(model, dataset) == pytest.approx(losses.mean(), rel=1e-5)
    with pytest.raises(ValueError, match="unknown label '0'"):
        model.fit(dataset, class_weight={0: 1, 1: 9})


def test_tagger_class_weight_applies_to_each_word():
    model, _ = tiny.tagger()
    model.compile(keras.optimizers.SGD(0.0))
    dataset = model.dataset(tiny.SENTENCES, tiny.TAGS)
    ((inputs, labels),) = dataset.as_numpy_iterator()
    is_word = labels >= 0
    log_probs = np.asarray(keras.ops.log_softmax(model(inputs)))[is_word]
    losses = -log_probs[range(len(log_probs)), labels[is_word]]
    expected = np.mean(losses * np.take([0.5, 3, 3, 7, 1], labels[is_word]))
    actual = measure_training_loss(model, dataset, class_weight={"O": 0.5, "PER": 3, "B-LOC": 7})
    assert actual == pytest.approx(expected, rel=1e-5)


def test_class_weight_is_rejected_by_tasks_without_labels(lm, lines):
    with pytest.raises(ValueError, match="`class_weight` is for a Classifier or a Tagger"):
        lm.fit(lm.dataset(lines), class_weight={0: 2})


@pytest.mark.parametrize("shuffle", [False, True])
def test_classifier_predict_returns_one_row_for_each_text_in_input_order(shuffle):
    model = scale_weights(tiny.classifier()[0])
    texts = ["so", "the film was dull " * 40, "so great", "", "a play that is fine"]
    dataset = model.dataset(texts, [0, 1, 1, 0, 1], batch_size=2, shuffle=shuffle).prefetch(1)
    np.testing.assert_allclose(model.predict(dataset, verbose=0), model.logits(texts), atol=1e-5)


def test_unshuffled_dataset_is_in_input_order():
    labels = list(range(len(tiny.LINES)))
    dataset = create_classifier(labels).dataset(tiny.LINES, labels, batch_size=3, shuffle=False)
    assert np.concatenate([batch_labels for _, batch_labels in dataset]).tolist() == labels


@pytest.mark.parametrize("name", ["tagger", "translator", "recognizer", "bidirectional"])
def test_sequence_predict_returns_one_row_for_each_example_in_input_order(name):
    model = tiny.FACTORIES[name]()[0]
    columns = {
        "tagger": [tiny.SENTENCES[:4], tiny.TAGS[:4]],
        "translator": [["Hund", "ein roter Hund", "hier"], ["dog", "a red dog", "here here"]],
        "recognizer": [list(map(tiny.create_tone, tiny.TONES[:4])), tiny.TONES[:4]],
        "bidirectional": [tiny.LINES[:4]],
    }[name]
    actual = model.predict(model.dataset(*columns, batch_size=2), verbose=0)
    for row, *example in zip(actual, *columns, strict=True):
        ((inputs, _),) = model.dataset(*([value] for value in example))
        expected = model(inputs)[0]
        np.testing.assert_allclose(row[: len(expected)], expected, atol=1e-5)
        assert not row[len(expected) :].any()
