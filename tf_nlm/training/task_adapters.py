"""Connects a task to the trainer: one adapter for examples, and one for a stream of tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tf_nlm.data.batches import Batch
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.data.examples import Pair, iterate_texts
from tf_nlm.data.keras_datasets import create_bptt_dataset, create_regenerating_dataset
from tf_nlm.data.stream import TokenStream, iterate_blocks
from tf_nlm.metrics.monitor import Monitor
from tf_nlm.tasks import LanguageModel, NetworkTask
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.training.recipe import TrainingConfig
from tf_nlm.training.splits import DataSplits

MIN_VALIDATION_ROW_LENGTH = 4096
"""Each row of a validation batch starts from a zero state, which is negligible at this length."""
VALIDATION_WINDOW_LENGTH = 128


class TaskAdapter:
    """Trains a task on the batches that its `create_batches` makes from examples."""

    def __init__(self, model: Any, config: TrainingConfig, splits: DataSplits) -> None:
        self.model = model
        self.config = config
        self.monitor: Monitor = model.monitor
        self._splits = splits
        self._train, self._valid = map(model.filter_examples, (splits.train, splits.valid))
        self._valid_dataset: Any = None
        self._prepare_batches()

    def _prepare_batches(self) -> None:
        self._generate_batches = self.model.create_batches(self._train, self.config)
        if self.monitor.name == "loss":
            valid_batches = self.model.create_batches(self._valid, self.config)(None)
            self._valid_dataset = self.create_dataset(valid_batches)

    def adapt_model(self) -> None:
        """Initializes a new model from the training data."""
        self.model.adapt_to_examples(self._train)

    def create_batches(self, random: np.random.Generator) -> Sequence[Batch]:
        batches: Sequence[Batch] = self._generate_batches(random)
        return batches

    def create_dataset(self, batches: Sequence[Batch]) -> Any:
        return create_regenerating_dataset(lambda: batches)

    def compute_validation_score(self) -> float:
        if self._valid_dataset is None:
            scores = self.measure_split(self._valid)
        else:
            scores = self.model.evaluate(self._valid_dataset, verbose=0, return_dict=True)
        return float(scores[self.monitor.name])

    def measure_split(self, examples: Iterable[Any]) -> dict[str, Any]:
        return dict(
            self.model.measure_examples(self.model.prepare_evaluation(examples, self.config))
        )

    def describe_data(self) -> str:
        description = f"{_count_examples(self._train):,} examples"
        tokenizer = self.model.get_tokenizers().get("tokenizer")
        if self.model.example_type is Pair and tokenizer and tokenizer.unk_id is not None:
            rate = _compute_oov_rate(tokenizer, tokenizer.spool(iterate_texts(self._train)))
            description += f", with {rate:.1%} of their tokens outside the vocabulary"
        if self._train is not self._splits.train:
            skipped_count = _count_examples(self._splits.train, self._splits.valid)
            skipped_count -= _count_examples(self._train, self._valid)
            if skipped_count:
                description += (
                    f"; {skipped_count:,} more have a side that is blank or too long, "
                    "and are left out"
                )
        return description


class TokenStreamAdapter(TaskAdapter):
    """Trains a `LanguageModel` on windows of a token stream, carrying its state across them."""

    def _prepare_batches(self) -> None:
        tokenizer, config = self.model.tokenizer, self.config
        self.model.network.check_length(config.sequence_length)
        self._stream, valid = map(tokenizer.spool, (self._train, self._valid))
        row_count = int(np.clip(len(valid) // MIN_VALIDATION_ROW_LENGTH, 1, config.batch_size))
        length = config.sequence_length if self.model.max_length else VALIDATION_WINDOW_LENGTH
        self._valid_dataset = self.create_dataset(
            BpttBatches(valid, tokenizer.eos_id, row_count, length)
        )
        # The state buffer must have its size before a checkpoint is restored into it.
        first_batch = self.create_batches(np.random.default_rng(0))[:1]
        self.model.make_room_for(self.create_dataset(first_batch))

    def adapt_model(self) -> None:
        self.model.adapt_to_ids(self._stream)

    def create_batches(self, random: np.random.Generator) -> BpttBatches:
        # Each epoch starts at another offset, so that the window boundaries differ.
        config = self.config
        offset = int(random.integers(len(self._stream)))
        sizes = config.batch_size, config.sequence_length
        length_random = random if config.vary_windows else None
        return BpttBatches(self._stream, self.model.tokenizer.eos_id, *sizes, length_random, offset)

    def create_dataset(self, batches: Any) -> Any:
        return create_bptt_dataset(batches)

    def describe_data(self) -> str:
        tokenizer = self.model.tokenizer
        return (
            f"{len(self._stream):,} tokens, {_compute_oov_rate(tokenizer, self._stream):.1%} of "
            f"them outside the vocabulary of {tokenizer.vocabulary_size:,}"
        )


def create_adapter(model: NetworkTask, config: TrainingConfig, splits: DataSplits) -> TaskAdapter:
    adapter_class = TokenStreamAdapter if isinstance(model, LanguageModel) else TaskAdapter
    return adapter_class(model, config, splits)


def _count_examples(*splits: Iterable[Any]) -> int:
    return sum(1 for examples in splits for _ in examples)


def _compute_oov_rate(tokenizer: Tokenizer, stream: TokenStream) -> float:
    oov_count = sum(np.count_nonzero(ids == tokenizer.unk_id) for ids in iterate_blocks(stream))
    return oov_count / len(stream)
