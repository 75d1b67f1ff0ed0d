"""A user-defined Keras model, and a padded batch for it."""

import keras
import numpy as np

CLASSES, WIDTH = 23, 8
RANDOM = np.random.default_rng(0)
IDS = (
    RANDOM.integers(1, CLASSES, (12, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (12, 1)))
).astype("int32")
LABELS = RANDOM.integers(CLASSES, size=(12, 6))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(CLASSES, WIDTH, mask_zero=True)
        self.dense = keras.layers.Dense(WIDTH, "tanh", kernel_regularizer="l2")

    def build(self, shape):
        self.embedding.build(shape)
        self.dense.build((*shape, WIDTH))

    def call(self, ids):
        return self.dense(self.embedding(ids))
