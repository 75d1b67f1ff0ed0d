"""BERT's pre-training task."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE, Floats
from tf_nlm.common.validation import check_positive
from tf_nlm.data.batches import BatchGenerator, chain_shards
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.data.stream import read_shard
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.layers.embedding import VocabularyHead
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.metrics.monitor import PERPLEXITY
from tf_nlm.metrics.perplexity import Evaluation, compute_perplexity
from tf_nlm.models.bert import BERT
from tf_nlm.ops.cross_entropy import softmax_cross_entropy
from tf_nlm.ops.tensors import Tensor, gather_positions
from tf_nlm.preprocessing.masked_lm import create_masked_batches
from tf_nlm.preprocessing.packing import EncodedWindow, Text, collate_windows
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.text_task import ENCODER_BATCH_TOKENS, TextTask
from tf_nlm.text.word_piece_tokenizer import MASK_TOKEN, WordPieceTokenizer

if TYPE_CHECKING:
    from tf_nlm.training.recipe import TrainingConfig

FILL_MASK_BATCH_SIZE = 32
SHARD_TOKENS = 2**22
"""The number of tokens loaded and shuffled together."""


class Candidate(NamedTuple):
    """A predicted token. `mask` is the zero-based index of its `[MASK]` within the text."""

    token: str
    probability: float
    mask: int


@keras.saving.register_keras_serializable("tf_nlm")
class MaskedLanguageModel(FusedLossMixin, TextTask):
    """Predicts masked tokens. Calling it returns logits `[batch, time, vocabulary]`.

    Args:
        network: A `tf_nlm.models.BERT`.
        tokenizer: A `tf_nlm.text.WordPieceTokenizer`.
        next_sentence: Whether to add a next-sentence prediction head and its loss.
        gradient: `"exact"` or `"sampled"`, as in `tf_nlm.ops.linear_cross_entropy`.
        max_length: The maximum number of tokens in a window. Defaults to that of `network`.

    Raises:
        TypeError: If `network` or `tokenizer` has another type.
        ValueError: If `next_sentence` is true and `network` has no pooler.
    """

    example_type = str
    monitor = PERPLEXITY

    network: BERT
    tokenizer: WordPieceTokenizer

    def __init__(
        self,
        network: BERT,
        tokenizer: WordPieceTokenizer,
        next_sentence: bool = False,
        gradient: str = "exact",
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(network, BERT) and isinstance(tokenizer, WordPieceTokenizer)):
            raise TypeError(
                "a masked language model takes a BERT and a WordPieceTokenizer. "
                f"Received: network={type(network).__name__}, tokenizer={type(tokenizer).__name__}"
            )
        if next_sentence and network.pooler is None:
            raise ValueError("next_sentence needs a network with a pooler")
        super().__init__(
            gradient, network=network, tokenizer=tokenizer, max_length=max_length, **kwargs
        )
        policy, shape = self.dtype_policy, (None, network.width)
        self.transform = Linear(network.width, network.blocks[0].widen.activation, dtype=policy)
        self.norm = LayerNorm(network.norm.epsilon, dtype=policy)
        self.head = VocabularyHead(tokenizer.vocabulary_size, True, network.embedding, dtype=policy)
        self.next_sentence = Linear(2, dtype=policy) if next_sentence else None
        if self.next_sentence is not None:
            self.next_sentence.build(shape)
        if network.pooler is not None:
            network.pooler.trainable = next_sentence
        self.build_weights()

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.masked_language_model import MaskedLanguageModelSignatures

        return MaskedLanguageModelSignatures

    def get_task_config(self) -> dict[str, Any]:
        return {
            "next_sentence": self.next_sentence is not None,
            "gradient": self.gradient,
            "max_length": self.max_length,
        }

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        """Returns the input of `head` for each token, or only at `inputs["positions"]` if set."""
        hidden = self.encode(inputs, training)
        named_inputs = inputs if isinstance(inputs, dict) else {}
        if "is_random" in named_inputs and self.is_in_fused_step:
            losses = softmax_cross_entropy(
                named_inputs["is_random"], self._compute_next_sentence_logits(hidden)
            )
            self.add_loss(ops.mean(losses))
        if "positions" in named_inputs:
            hidden = gather_positions(hidden, named_inputs["positions"])
        return self.norm(self.transform(hidden))

    # ---- Training ----

    def adapt(self, lines: Iterable[str]) -> None:
        """Initializes the output bias of a new model from the token frequencies of `lines`."""
        self.head.initialize_unigram_bias(self.tokenizer.spool(lines))

    def adapt_to_examples(self, examples: Iterable[Any]) -> None:
        self.adapt(examples)

    def create_batches(self, examples: Iterable[Any], config: "TrainingConfig") -> BatchGenerator:
        return self.create_batch_generator(examples, config.batch_size, config.sequence_length)

    def dataset(
        self,
        lines: Iterable[str],
        batch_size: int = 32,
        sequence_length: int = 128,
        shuffle: bool = True,
    ) -> Any:
        """Creates a dataset for `fit` and `evaluate`, with 15% of the tokens to predict.

        Args:
            lines: The text, one string per line, which is packed as one token stream.
            batch_size: The number of rows in a batch.
            sequence_length: The number of tokens in a row, capped at `max_length`.
            shuffle: Whether to resample rows and masks for each epoch. Use `False` for validation.
        """
        return create_dataset(
            self.create_batch_generator(lines, batch_size, sequence_length), shuffle
        )

    def create_batch_generator(
        self, lines: Iterable[str], batch_size: int, sequence_length: int
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        return self._create_masked_generator(
            lines, batch_size, sequence_length, self.next_sentence is not None
        )

    def _create_masked_generator(
        self, lines: Iterable[str], batch_size: int, length: int, use_pairs: bool
    ) -> BatchGenerator:
        length = min(length, self.max_length or length)
        stream = self.tokenizer.spool(lines)
        shard_count = -(-len(stream) // SHARD_TOKENS)

        def load_shard(shard_index: int) -> BatchGenerator:
            ids = read_shard(stream, shard_index, shard_count)
            return functools.partial(
                create_masked_batches, self.tokenizer, ids, batch_size, length, use_pairs
            )

        return chain_shards(shard_count, load_shard)

    def measure(self, lines: Iterable[str]) -> Evaluation:
        """Returns the perplexity of masked tokens in `lines`, with fixed masks in rows of 128."""
        loss, token_count, unknown_count = 0.0, 0, 0
        for inputs, labels in self._create_masked_generator(lines, 8, 128, use_pairs=False)(None):
            loss += self.run_traced(self._compute_total_loss, {**inputs, "labels": labels}).item()
            token_count += int(np.count_nonzero(labels != IGNORE))
            unknown_count += int(np.count_nonzero(labels == self.tokenizer.unk_id))
        return Evaluation(compute_perplexity(loss, token_count), token_count, unknown_count)

    def _compute_total_loss(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.head.loss(
            inputs["labels"], self.compute_hidden_states(inputs, False), reduction="sum"
        )

    # ---- Text ----

    def fill_mask(
        self, texts: Iterable[Text], top_k: int = 5, truncation: bool = False
    ) -> list[list[Candidate]]:
        """Predicts the most probable tokens for each `[MASK]`.

        Args:
            texts: Strings, or pairs of strings.
            top_k: The number of candidates for each mask.
            truncation: Whether to drop the tokens past `max_length`, masks included.

        Returns:
            A list of `Candidate` for each text, ordered by mask and then by descending probability.

        Raises:
            ValueError: If a text has no `[MASK]`, or `top_k` is not positive.
        """
        check_positive(top_k=top_k)
        rows = self.create_packer(truncation).encode(texts)
        candidates: list[list[Candidate]] = [[] for _ in {row.text_index for row in rows}]
        # All masks of a pair's first text come before those of its second.
        spans = [(row, row.owned_tokens, row.position_offset) for row in rows]
        spans += [(row, row.second_owned_tokens, row.second_position_offset) for row in rows]
        mask_positions = [
            (row, token + offset)
            for row, token_range, offset in spans
            for token in token_range
            if row.ids[token + offset] == self.tokenizer.mask_id
        ]
        if unmasked := set(range(len(candidates))) - {row.text_index for row, _ in mask_positions}:
            raise ValueError(f"text {min(unmasked)} has no {MASK_TOKEN} to fill")
        top_k = min(top_k, self.tokenizer.vocabulary_size)

        def predict_top_k(batch: list[tuple[EncodedWindow, int]]) -> Iterable[tuple[Any, Any]]:
            windows, positions = zip(*batch, strict=True)
            inputs = collate_windows(windows)
            inputs["positions"] = np.array(positions, np.int32)[:, None]
            top_tokens = ops.top_k(
                self.run_traced(self.compute_token_probabilities, inputs)[:, 0], top_k
            )
            return zip(*(ops.convert_to_numpy(x).tolist() for x in top_tokens), strict=True)

        lengths = [len(row.ids) for row, _ in mask_positions]
        limits = self.get_batch_limits(BatchLimits(FILL_MASK_BATCH_SIZE, ENCODER_BATCH_TOKENS))
        predictions = map_batches(predict_top_k, mask_positions, lengths, limits)
        for (row, _), (probabilities, ids) in zip(mask_positions, predictions, strict=True):
            mask_index = len(candidates[row.text_index]) // top_k
            candidates[row.text_index] += [
                Candidate(self.tokenizer.vocabulary[token_id], probability, mask_index)
                for token_id, probability in zip(ids, probabilities, strict=True)
            ]
        return candidates

    def compute_token_probabilities(self, inputs: dict[str, Tensor]) -> Tensor:
        """Returns float32 probabilities `[batch, positions, vocabulary]`."""
        return ops.softmax(
            ops.cast(self.head(self.compute_hidden_states(inputs, False)), "float32")
        )

    def follows(self, pairs: Iterable[tuple[str, str]], truncation: bool = False) -> Floats:
        """Computes the probability that the second text of each pair directly follows the first.

        Args:
            pairs: Pairs of strings.
            truncation: Whether to truncate pairs to `max_length` tokens.

        Returns:
            An array `[pairs]`.

        Raises:
            ValueError: If the model was created without `next_sentence`.
        """
        if self.next_sentence is None:
            raise ValueError("this model has no head for the next-sentence task")
        return self.map_texts(self._compute_next_sentence_probabilities, pairs, truncation)[:, 0]

    def _compute_next_sentence_probabilities(self, inputs: dict[str, Tensor]) -> Tensor:
        return ops.softmax(
            ops.cast(self._compute_next_sentence_logits(self.encode(inputs)), "float32")
        )

    def _compute_next_sentence_logits(self, hidden: Tensor) -> Tensor:
        assert self.next_sentence is not None
        assert self.network.pooler is not None
        return self.next_sentence(self.network.pooler(hidden[:, 0]))
