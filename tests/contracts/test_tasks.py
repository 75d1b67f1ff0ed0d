"""The contract of every task. A new task needs a factory in `tiny` and an entry in `EXAMPLES`."""

import keras
import numpy as np
import pytest

import tf_nlm
from tests.helpers import tiny
from tests.helpers.support import create_classification_examples, create_translation_pairs
from tf_nlm import tasks
from tf_nlm.data import Labelled, Pair, Tagged
from tf_nlm.tasks.registry import find_task_class, serialize_task
from tf_nlm.training.recipe import TrainingConfig

RECORDINGS = [Pair(tiny.create_tone(words), words) for words in tiny.TONES]
EXAMPLES = {
    "language_model": tiny.LINES,
    "masked": tiny.LINES,
    "bidirectional": tiny.LINES,
    "classifier": [Labelled(*example) for example in create_classification_examples(8)[:7]],
    "tagger": list(map(Tagged, tiny.SENTENCES, tiny.TAGS)),
    "translator": [Pair(*pair) for pair in create_translation_pairs(7)],
    "recognizer": RECORDINGS,
    "detector": RECORDINGS,
    "embedder": None,
}


@pytest.fixture(scope="module")
def models():
    return {name: tiny.FACTORIES[name]()[0] for name in EXAMPLES}


def test_contract_covers_every_registered_task(models):
    task_classes = {
        value
        for name, value in keras.saving.get_custom_objects().items()
        if name.startswith("tf_nlm>")
        and isinstance(value, type)
        and issubclass(value, tasks.NetworkTask)
    }
    assert {type(model) for model in models.values()} == task_classes


@pytest.mark.parametrize("name", EXAMPLES)
def test_task_is_found_by_name_and_declares_signatures(models, name):
    model = models[name]
    assert find_task_class(serialize_task(model)["name"]) is type(model)
    assert issubclass(model.get_signatures_class(), tf_nlm.serving.TaskSignatures)
    assert model.example_type is (EXAMPLES[name] and type(EXAMPLES[name][0]))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name]])
def test_task_declarations_give_its_monitored_score(models, name):
    model, examples, config = models[name], EXAMPLES[name], TrainingConfig(batch_size=8)
    if model.monitor.name == "loss":
        inputs, labels = model.create_batches(examples, config)(None)[0]
        model.compile(run_eagerly=True)
        scores = model.test_on_batch(inputs, labels, return_dict=True)
    else:
        scores = model.measure_examples(model.prepare_evaluation(examples, config))
    assert np.isfinite(scores[model.monitor.name])


def test_unregistered_subclass_is_not_saved_as_its_base_class(tmp_path):
    class Unregistered(tasks.Embedder):
        pass

    model = Unregistered(tf_nlm.models.BagOfWords(4), tf_nlm.text.WordTokenizer.train(tiny.LINES))
    with pytest.raises(ValueError, match="decorate Unregistered"):
        tf_nlm.zoo.save(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_task_without_declarations_is_neither_exported_nor_trained(tmp_path):
    @keras.saving.register_keras_serializable("tests")
    class Undeclared(tasks.TextTask):
        pass

    model = Undeclared(tf_nlm.models.BagOfWords(4), tf_nlm.text.WordTokenizer.train(tiny.LINES))
    with pytest.raises(ValueError, match="does not define get_signatures_class"):
        tf_nlm.serving.export(model, tmp_path / "export")
    for name, message in (("tests>Undeclared", "has no loss"), ("other>Task", "unknown task")):
        with pytest.raises(ValueError, match=message):
            tf_nlm.training.train(
                "rnnlm-ptb", tmp_path / "run", train=tiny.LINES, overrides={"task.name": name}
            )
