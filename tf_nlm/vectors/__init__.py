"""Word vectors. TensorFlow is imported only to train them or to create an embedding layer."""

from tf_nlm.vectors.bias import bias_direction, debias, measure_bias
from tf_nlm.vectors.glove_training import glove
from tf_nlm.vectors.word2vec_training import word2vec
from tf_nlm.vectors.word_vectors import UnknownWordError, WordVectors

__all__ = [
    "UnknownWordError",
    "WordVectors",
    "bias_direction",
    "debias",
    "glove",
    "measure_bias",
    "word2vec",
]
