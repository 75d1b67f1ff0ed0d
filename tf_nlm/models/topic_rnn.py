"""The topic-conditioned recurrent language model."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import check_positive
from tf_nlm.data.stream import TokenStream, read_shard
from tf_nlm.layers.sliding_state import NO_TOKEN, update_sliding_state
from tf_nlm.models.rnn import RNN
from tf_nlm.ops.tensors import Tensor

SENTENCES_PER_DOCUMENT = 10
MAX_DOCUMENTS, MAX_TOKENS = 20_000, 2**22
"""A larger corpus is subsampled, which suffices for a few dozen topics."""
MAX_DOCUMENT_FREQUENCY = 0.25
"""Words that occur in more than this fraction of the documents are excluded from the topics."""


@keras.saving.register_keras_serializable("tf_nlm")
class TopicRNN(RNN):
    """Mikolov and Zweig (2012), "Context dependent recurrent neural network language model".

    Latent Dirichlet allocation gives each word a distribution over topics. The recency-weighted
    geometric mean of these distributions is an input to the recurrent layer and to the output
    layer. `LanguageModel.adapt`, which a recipe calls, fits the topics. Until then the
    distributions are uniform and the network is equivalent to `RNN`.

    Args:
        num_topics: The number of topics.
        topic_decay: A word's weight relative to that of the next word.
        topic_context: The number of most recent words that have nonzero weight.
        topic_dropout: The dropout rate of the topic vector.
        kwargs: See `RNN`.
    """

    def __init__(
        self,
        num_topics: int = 40,
        topic_decay: float = 0.97,
        topic_context: int = 100,
        topic_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        check_positive(num_topics=num_topics, topic_context=topic_context)
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.num_topics = num_topics
        self.topic_context = topic_context
        distances = np.arange(topic_context)[::-1]
        self.recency = topic_decay**distances / np.sum(topic_decay**distances)
        self.topic_dropout = keras.layers.Dropout(topic_dropout, dtype=policy)
        self.topics_to_output = keras.layers.Dense(
            self.width, use_bias=False, kernel_initializer="zeros", dtype=policy
        )

    def build(self, *shapes: Any) -> None:
        super().build()
        self.log_topics = self.add_weight(
            shape=(self.vocabulary_size, self.num_topics),
            initializer="zeros",
            trainable=False,
            name="log_topics",
        )

    def adapt(self, stream: TokenStream, end_id: int) -> None:
        super().adapt(stream, end_id)
        sample = read_shard(stream, 0, -(-len(stream) // MAX_TOKENS))
        self.log_topics.assign(fit_log_topics(sample, end_id, *self.log_topics.shape))

    def initial_state(self, batch_size: Tensor) -> list[Tensor]:
        history = ops.full((batch_size, self.topic_context - 1), NO_TOKEN, "int32")
        return [history, *super().initial_state(batch_size)]

    def compute_topic_probabilities(self, words: Tensor) -> Tensor:
        """Maps ids `[batch, topic_context - 1 + time]` to probabilities `[batch, time, topics]`."""
        log_probs = ops.take(self.log_topics, ops.maximum(words, 0), axis=0)
        log_probs = ops.where((words == NO_TOKEN)[..., None], 0, log_probs)
        weights = ops.cast(
            np.tile(self.recency[:, None, None], (1, self.num_topics, 1)), log_probs.dtype
        )
        return ops.softmax(ops.depthwise_conv(log_probs, weights, data_format="channels_last"))

    def call(
        self,
        ids: Tensor,
        state: Sequence[Tensor],
        padding_mask: Tensor | None = None,
        training: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        words, history = update_sliding_state(state[0], ids, padding_mask)
        # The square root reduces the dominance of the main topic. A uniform distribution maps to 0.
        topics = ops.sqrt(self.compute_topic_probabilities(words) * self.num_topics) - 1
        topics = self.topic_dropout(topics, training=training)
        x = ops.concatenate([self.embed(ids, training), topics], axis=-1)
        x, new_state = self.stack(x, state[1:], mask=padding_mask, training=training)
        output = self.projection(self.dropout(x, training=training))
        return output + self.topics_to_output(topics), [history, *new_state]


def fit_log_topics(
    stream: Ids, end_id: int, vocabulary_size: int, topic_count: int
) -> NDArray[np.float32]:
    """Returns the log probability of each word in each topic, centered over the topics."""
    from scipy import sparse
    from sklearn.decomposition import LatentDirichletAllocation

    document_ids = np.cumsum(stream == end_id) // SENTENCES_PER_DOCUMENT
    counts = sparse.csr_array(
        (np.ones(len(stream), np.float32), (document_ids, stream)),
        (document_ids[-1] + 1, vocabulary_size),
    )
    counts = counts[:: -(-counts.shape[0] // MAX_DOCUMENTS)]
    frequencies = (counts > 0).mean(axis=0)
    (word_ids,) = np.nonzero((frequencies > 0) & (frequencies <= MAX_DOCUMENT_FREQUENCY))
    log_topics = np.zeros((vocabulary_size, topic_count), np.float32)
    if len(word_ids):
        # The prior prevents a rare word from giving a topic probability 0.
        lda = LatentDirichletAllocation(
            topic_count, topic_word_prior=0.1, max_iter=20, random_state=0
        )
        pseudocounts = lda.fit(counts[:, word_ids]).components_
        log_probs = np.log(pseudocounts / pseudocounts.sum(axis=1, keepdims=True)).T
        log_topics[word_ids] = log_probs - log_probs.mean(axis=1, keepdims=True)
    return log_topics
