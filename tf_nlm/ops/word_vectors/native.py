"""The native word2vec and GloVe steps, which process one example at a time on each thread."""

from typing import Any

import tensorflow as tf

from tf_nlm.ops import library


def create_word2vec_step(
    input_embeddings: tf.Variable, output_embeddings: tf.Variable, is_cbow: bool, max_threads: int
) -> Any:
    kernel = library.load().ops.tf_nlm_word2vec
    return lambda *batch: kernel(
        input_embeddings.handle, output_embeddings.handle, *batch, is_cbow, max_threads
    )


def create_glove_step(
    embeddings: tf.Variable,
    bias_and_accumulator: tf.Variable,
    learning_rate: float,
    max_threads: int,
) -> Any:
    kernel = library.load().ops.tf_nlm_glove
    return lambda *batch: kernel(
        embeddings.handle, bias_and_accumulator.handle, *batch, learning_rate, max_threads
    )
