"""The inputs on which the results in `tests/stored` were recorded. Changing one invalidates them.

The tests of stored files use only documented names of tf_nlm and share no other test helper, so
that no refactoring has a reason to edit them.
"""

import contextlib

import keras
import numpy as np
import pytest

from tf_nlm import tasks
from tf_nlm.data import Sound

LINES = ["Bob saw Rome", "Carla Diaz saw Oslo"]
SAMPLE_RATE = 16_000
TONE_FREQUENCIES = {"lo": 300, "hi": 1200}
ENCODER_TASKS = (
    tasks.BidirectionalLanguageModel,
    tasks.Classifier,
    tasks.Embedder,
    tasks.MaskedLanguageModel,
    tasks.Tagger,
)


def create_tone(word):
    times = np.arange(4000) / SAMPLE_RATE
    return Sound(np.sin(2 * np.pi * TONE_FREQUENCIES[word] * times) / 2, SAMPLE_RATE)


def compute_outputs(model, source=None):
    """Returns the last 8 outputs of a task. `source` is for a task that trains on pairs."""
    if isinstance(model, tasks.LanguageModel):
        inputs = np.array([[3, 1, 4, 2]])
    elif isinstance(model, ENCODER_TASKS):
        inputs = model.inputs(LINES[:1])
    else:
        # A detector adds a batch of noise, and the order of batches is not stored.
        batches = [batch[0] for batch in model.dataset([source], ["hi"], 1, shuffle=False)]
        inputs = max(batches, key=lambda batch: batch["source"].shape[1])
    return np.ravel(model(inputs))[-8:].tolist()


@contextlib.contextmanager
def record_training_steps(max_steps=None):
    """Yields a list that gains an item per step. Raises KeyboardInterrupt after `max_steps`."""
    steps = []
    run_callbacks = keras.callbacks.CallbackList.on_train_batch_end

    def record_step(self, batch, logs=None):
        run_callbacks(self, batch, logs)
        steps.append(batch)
        if len(steps) == max_steps:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keras.callbacks.CallbackList, "on_train_batch_end", record_step)
        yield steps
