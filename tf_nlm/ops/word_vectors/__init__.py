"""The training steps of word2vec and GloVe, which update TensorFlow variables in place.

`custom_ops/word_vectors.h` describes the arguments.
"""

from typing import Any

import tensorflow as tf

from tf_nlm.ops import dispatch
from tf_nlm.ops.word_vectors import native, portable

DIM_ALIGNMENT = 16


def get_padded_width(width: int) -> int:
    """Rounds `width` up to a multiple of `DIM_ALIGNMENT`."""
    return -(-width // DIM_ALIGNMENT) * DIM_ALIGNMENT


def create_word2vec_step(
    input_embeddings: tf.Variable,
    output_embeddings: tf.Variable,
    is_cbow: bool,
    max_threads: int = 0,
) -> Any:
    """Returns a function of word ids, window starts and ends, binary targets and learning rates."""
    if dispatch.has_library():
        return native.create_word2vec_step(
            input_embeddings, output_embeddings, is_cbow, max_threads
        )
    return portable.create_word2vec_step(input_embeddings, output_embeddings, is_cbow)


def create_glove_step(
    embeddings: tf.Variable,
    bias_and_accumulator: tf.Variable,
    learning_rate: float,
    max_threads: int = 0,
) -> Any:
    """Returns a function from co-occurrences, their targets and their weights to their losses."""
    if dispatch.has_library():
        return native.create_glove_step(
            embeddings, bias_and_accumulator, learning_rate, max_threads
        )
    return portable.create_glove_step(embeddings, bias_and_accumulator, learning_rate)
