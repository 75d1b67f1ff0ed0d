"""ELMo's pre-training task."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_positive
from tf_nlm.data.batches import Batch, BatchGenerator, batch_by_length, chain_shards
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.data.spool import SpooledLines
from tf_nlm.inference.prediction import RowMetadata, add_row_metadata
from tf_nlm.layers.embedding import VocabularyHead
from tf_nlm.metrics.monitor import PERPLEXITY
from tf_nlm.metrics.perplexity import Evaluation, compute_perplexity
from tf_nlm.models.elmo import ELMo
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.packing import EncodedWindow, collate_windows, pad_sequences
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.text_task import TextTask, standardize_inputs
from tf_nlm.text.chunking import split_long_line
from tf_nlm.text.spelling_tokenizer import SpellingTokenizer
from tf_nlm.text.tokenizer import EMPTY_TEXT_MESSAGE, iterate_counted_lines

if TYPE_CHECKING:
    from tf_nlm.training.recipe import TrainingConfig

EVALUATION_SEQUENCE_LENGTH = 1024
SHARD_BLOCKS = 64
"""The number of text blocks loaded and shuffled together: about 4 MB."""


@dataclass(frozen=True)
class BidirectionalEvaluation(Evaluation):
    """Perplexity in each direction. `perplexity` is their geometric mean."""

    forward_perplexity: float
    backward_perplexity: float


@keras.saving.register_keras_serializable("tf_nlm")
class BidirectionalLanguageModel(FusedLossMixin, TextTask):
    """Predicts each word from its left context and, independently, from its right context.

    Calling it returns logits `[batch, time, 2, vocabulary]`, for the next word and the previous
    one. The directions share the output embeddings, and each line starts from the initial state.

    Args:
        network: A `tf_nlm.models.ELMo`.
        tokenizer: A `tf_nlm.text.SpellingTokenizer`, which sets the output vocabulary.
        gradient: `"exact"` or `"sampled"`, as in `tf_nlm.ops.linear_cross_entropy`.

    Raises:
        TypeError: If `network` is not an `ELMo`.
    """

    example_type = str
    monitor = PERPLEXITY

    network: ELMo
    tokenizer: SpellingTokenizer

    def __init__(
        self, network: ELMo, tokenizer: SpellingTokenizer, gradient: str = "exact", **kwargs: Any
    ) -> None:
        if not isinstance(network, ELMo):
            raise TypeError(f"network must be a tf_nlm.models.ELMo, not {network!r}")
        super().__init__(gradient, network=network, tokenizer=tokenizer, **kwargs)
        self.head = VocabularyHead(tokenizer.vocabulary_size, dtype=self.dtype_policy)
        self.encode(self.inputs([""]))
        network.mix.trainable = False  # Only downstream tasks use the scalar mix.
        self.build_weights()

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.embedder import EmbedderSignatures

        return EmbedderSignatures

    def get_task_config(self) -> dict[str, Any]:
        return {"gradient": self.gradient}

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        inputs = standardize_inputs(inputs)
        layers, _ = self.network.read(inputs["ids"], inputs["padding_mask"], training=training)
        top = self.network.dropout(layers[-1], training=training)
        return ops.reshape(top, (*ops.shape(top)[:2], 2, self.network.width))

    def adapt(self, lines: Iterable[str]) -> None:
        """Initializes the output bias of a new model from the word frequencies of `lines`."""
        self.head.initialize_unigram_bias(self.tokenizer.spool(lines))

    def adapt_to_examples(self, examples: Iterable[Any]) -> None:
        self.adapt(examples)

    def create_batches(self, examples: Iterable[Any], config: "TrainingConfig") -> BatchGenerator:
        return self.create_batch_generator(examples, config.batch_size, config.sequence_length)

    def dataset(
        self,
        lines: Iterable[str],
        batch_size: int = 32,
        sequence_length: int = 64,
        shuffle: bool = True,
    ) -> Any:
        """Creates a dataset for `fit` and `evaluate`.

        Args:
            lines: The text, one string per line.
            batch_size: The number of full-length rows in a batch. Batches of shorter lines have
                more rows, so that each step has a similar number of tokens.
            sequence_length: The maximum number of tokens in a row. Longer lines are split.
            shuffle: Whether to shuffle for each epoch.

        Raises:
            ValueError: If the text is empty, or a size is not positive.
        """
        return create_dataset(
            self.create_batch_generator(lines, batch_size, sequence_length), shuffle
        )

    def create_batch_generator(
        self, lines: Iterable[str], batch_size: int, sequence_length: int
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        check_positive(batch_size=batch_size, sequence_length=sequence_length)
        text = SpooledLines(
            piece for line in iterate_counted_lines(lines) for piece in split_long_line(line)
        )
        if not len(text):
            raise ValueError(EMPTY_TEXT_MESSAGE)
        shard_count = -(-len(text.blocks) // SHARD_BLOCKS)

        block_starts = np.cumsum([0, *(len(text.block(block)) for block in text.blocks)]).tolist()

        def load_shard(shard_index: int) -> BatchGenerator:
            indexed_lines = (
                indexed_line
                for block in text.blocks[shard_index::shard_count]
                for indexed_line in enumerate(text.block(block), block_starts[block])
            )
            return self._create_shard_generator(indexed_lines, batch_size, sequence_length)

        return chain_shards(shard_count, load_shard)

    def _create_shard_generator(
        self, indexed_lines: Iterable[tuple[int, str]], batch_size: int, sequence_length: int
    ) -> BatchGenerator:
        prefix_ids, suffix_ids = self.tokenizer.get_special_token_ids()
        windows, labels = [], []
        for line_index, line in indexed_lines:
            ids = np.concatenate([prefix_ids, self.tokenizer.encode_for_encoder(line), suffix_ids])
            words = np.pad(ids[:, 0], 1, constant_values=IGNORE)
            neighbors = np.stack([words[2:], words[:-2]], axis=1)
            for positions in np.array_split(np.arange(len(ids)), -(-len(ids) // sequence_length)):
                windows.append(
                    EncodedWindow(line_index, ids[positions], range(0), 0, len(positions))
                )
                labels.append(neighbors[positions])

        def collate(indices: Any) -> Batch:
            batch = (
                collate_windows([windows[i] for i in indices]),
                pad_sequences([labels[i] for i in indices], IGNORE),
            )
            metadata = [RowMetadata(windows[i].text_index, i, len(labels[i])) for i in indices]
            return add_row_metadata(batch, metadata)

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            order = random.permutation(len(windows)) if random else np.arange(len(windows))
            lengths = [len(labels[i]) for i in order]
            batch_indices = [
                order[x]
                for x in batch_by_length(lengths, len(windows), batch_size * sequence_length)
            ]
            if random:
                random.shuffle(batch_indices)
            return list(map(collate, batch_indices))

        return generate_batches

    def measure(self, lines: Iterable[str]) -> BidirectionalEvaluation:
        """Returns the perplexities on `lines`. Each direction also predicts the line boundary."""
        total_losses, token_count, unknown_count = np.zeros(2), 0, 0
        for inputs, labels in self.create_batch_generator(lines, 4, EVALUATION_SEQUENCE_LENGTH)(
            None
        ):
            total_losses += self.run_traced(
                self._compute_total_losses, {**inputs, "labels": labels}
            )
            token_count += int(np.count_nonzero(labels[..., 0] != IGNORE))
            unknown_count += int(np.count_nonzero(labels[..., 0] == self.tokenizer.unk_id))
        forward, backward = total_losses.tolist()
        perplexity = compute_perplexity((forward + backward) / 2, token_count)
        per_direction = [compute_perplexity(loss, token_count) for loss in (forward, backward)]
        return BidirectionalEvaluation(perplexity, token_count, unknown_count, *per_direction)

    def _compute_total_losses(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden = self.compute_hidden_states(inputs, False)
        return ops.sum(self.head.loss(inputs["labels"], hidden, reduction="none"), axis=(0, 1))
