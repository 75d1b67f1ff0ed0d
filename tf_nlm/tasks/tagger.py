"""Token classification and named-entity recognition."""

import bisect
import functools
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_equal_lengths, validate_text, validate_text_list
from tf_nlm.data.batches import MAX_BATCH_TOKENS, Batch, BatchGenerator, create_shuffled_batches
from tf_nlm.data.examples import OUTSIDE_TAG, Entity, Tagged, split_tag
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.inference.prediction import RowMetadata, add_row_metadata
from tf_nlm.metrics.entities import EntityF1, TagScheme
from tf_nlm.metrics.monitor import Monitor
from tf_nlm.ops.tensors import Tensor, gather_positions
from tf_nlm.preprocessing.labels import Label
from tf_nlm.preprocessing.packing import collate_windows, pad_sequences
from tf_nlm.tasks.labeling_task import Encoder, LabelingTask
from tf_nlm.text.tokenizer import WordSpan

Sentences = Iterable[Sequence[str]]


@dataclass(frozen=True)
class EntityScores:
    """Entity-level F1, precision and recall, and the number of true entities."""

    f1: float
    precision: float
    recall: float
    entities: int


@keras.saving.register_keras_serializable("tf_nlm")
class Tagger(LabelingTask):
    """Tags words and extracts entities. Calling it returns logits `[batch, time, labels]`.

    A word is tagged at its first token. See `tf_nlm.tasks.LabelingTask` for the other arguments.

    Args:
        labels: Tags such as `O`, `B-PER` and `I-PER`, in any common scheme.
        strict: Whether to decode only sequences in which each entity begins with its `B` tag. IOB1
            requires `False`.
    """

    example_type = Tagged
    monitor = Monitor("f1", "f1_scores", greater_is_better=True)

    def __init__(
        self,
        encoder: Encoder,
        labels: Sequence[str],
        *args: Any,
        strict: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, labels, *args, **kwargs)
        self.tokenizer.words("")  # Raises early if this tokenizer cannot locate words.
        self.strict = strict
        self.build_weights()

    @classmethod
    def infer_options(cls, options: Mapping[str, Any], examples: Iterable[Any]) -> dict[str, Any]:
        if options.get("labels"):
            return {}
        entity_types = {split_tag(tag)[1] for example in examples for tag in example.tags} - {""}
        tags = [f"{prefix}-{name}" for name in sorted(entity_types) for prefix in "BI"]
        return {"labels": [OUTSIDE_TAG, *tags]}

    def supports_labels(self, labels: Sequence[str]) -> bool:
        return {split_tag(tag)[1] for tag in labels} <= set(self.tag_scheme.labels)

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.tagger import TaggerSignatures

        return TaggerSignatures

    @property
    def tag_scheme(self) -> TagScheme:
        """The tag scheme of the current `labels` and `strict`."""
        return _create_tag_scheme(tuple(self.labels), self.strict)

    def get_trace_settings(self) -> Hashable:
        return super().get_trace_settings(), tuple(self.labels), self.strict

    def find_classes(self, label: Any) -> list[int]:
        """Returns the class indices of a tag, or of all tags of an entity type such as `PER`."""
        indices = [i for i, (_, name) in enumerate(self.tag_scheme.parts) if name and name == label]
        return indices or super().find_classes(label)

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns float32 logits for each token, or only at `inputs["positions"]` if present."""
        hidden = self.encode(inputs, training)
        if isinstance(inputs, dict) and "positions" in inputs:
            hidden = gather_positions(hidden, inputs["positions"])
        return ops.cast(self.head(self.dropout(hidden, training=training)), "float32")

    def get_task_config(self) -> dict[str, Any]:
        return {**super().get_task_config(), "strict": self.strict}

    def get_default_metrics(self) -> list[keras.Metric]:
        return [EntityF1(list(map(str, self.labels)), self.strict)]

    def tag(self, texts: Iterable[str], truncation: bool = False) -> list[list[Entity]]:
        """Extracts the entities of each text.

        Args:
            texts: Strings.
            truncation: Whether to skip the words that start past `max_length`.

        Returns:
            A list of `Entity` for each text, with `start` and `end` as character offsets.
        """
        texts = list(map(validate_text, validate_text_list(texts)))
        logits_by_text = self.map_tokens(self.call, self.create_packer(truncation).encode(texts))
        words = [
            [word for word in self.tokenizer.words(text) if word.token < len(token_logits)]
            for text, token_logits in zip(texts, logits_by_text, strict=True)
        ]
        logits = [
            x[[word.token for word in spans]]
            for x, spans in zip(logits_by_text, words, strict=True)
        ]
        lengths = [len(text_words) + 1 for text_words in words]
        limits = self.get_batch_limits(BatchLimits(MAX_BATCH_TOKENS, MAX_BATCH_TOKENS))
        tags = map_batches(self._decode_batch, logits, lengths, limits)
        return list(map(_create_entities, texts, words, self.tag_scheme.find_spans(tags)))

    def _decode_batch(self, word_logits: list[Any]) -> list[Any]:
        logits = pad_sequences(word_logits, 0, np.float32)
        word_counts = np.array(list(map(len, word_logits)))
        is_word = np.arange(logits.shape[1]) < word_counts[:, None]
        tags = self.run_traced(self._decode_tags, {"logits": logits, "is_word": is_word})
        return [row[:count] for row, count in zip(tags, word_counts, strict=True)]

    def _decode_tags(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.tag_scheme.decode(inputs["logits"], inputs["is_word"])

    def dataset(
        self,
        sentences: Sentences,
        tags: Sentences,
        batch_size: int = 32,
        shuffle: bool = True,
        truncation: bool = False,
    ) -> Any:
        """Creates a dataset for `fit`, `evaluate` and `predict`.

        Args:
            sentences: A list of words for each sentence.
            tags: A list of tags for each sentence. The scheme may differ from that of `labels`.
            batch_size: The maximum number of windows in a batch.
            shuffle: Whether to shuffle and bucket by length. Otherwise the input order is kept.
            truncation: Whether to truncate sentences to `max_length` tokens.

        Raises:
            ValueError: If word and tag counts differ, or an entity type is not in `labels`.
        """
        return create_dataset(
            self.create_batch_generator(sentences, tags, batch_size, truncation), shuffle
        )

    def create_batch_generator(
        self, sentences: Sentences, tags: Sentences, batch_size: int, truncation: bool = False
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        texts, entities = _join_sentences(sentences, tags)
        words = list(map(self.tokenizer.words, texts))
        targets = list(map(self._encode_tags, words, entities))
        windows = self.create_packer(truncation).encode(texts)
        positions, labels = [], []
        for window in windows:
            bounds = window.owned_tokens.start, window.owned_tokens.stop
            text_words = words[window.text_index]
            word_range = range(*(bisect.bisect_left(text_words, (token,)) for token in bounds))
            positions.append([text_words[i].token + window.position_offset for i in word_range])
            labels.append([targets[window.text_index][i] for i in word_range])

        def collate(indices: list[int]) -> Batch:
            inputs = collate_windows([windows[i] for i in indices])
            inputs["positions"] = pad_sequences([positions[i] for i in indices], 0)
            metadata = [RowMetadata(windows[i].text_index, i, len(labels[i])) for i in indices]
            return add_row_metadata(
                (inputs, pad_sequences([labels[i] for i in indices], IGNORE)), metadata
            )

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            lengths = [len(window.ids) for window in windows]
            return list(map(collate, create_shuffled_batches(lengths, batch_size, random)))

        return generate_batches

    def measure(
        self, sentences: Sentences, tags: Sentences, truncation: bool = False
    ) -> EntityScores:
        """Returns the entity-level scores of `tag`, on each sentence's words joined by spaces."""
        texts, entities = _join_sentences(sentences, tags)
        expected, predicted = (
            {(index, *entity) for index, row in enumerate(entities_by_text) for entity in row}
            for entities_by_text in (entities, self.tag(texts, truncation))
        )
        correct_count = len(expected & predicted)
        totals = (len(expected) + len(predicted)) / 2, len(predicted), len(expected)
        f1, precision, recall = (correct_count / total if total else 0.0 for total in totals)
        return EntityScores(f1, precision, recall, len(expected))

    def _encode_tags(self, words: list[WordSpan], entities: list[Entity]) -> list[int]:
        """Returns tag ids, aligned by character offset: the data may split words differently."""
        starts, targets = [word.start for word in words], [IGNORE] * len(words)
        if ("", "") in self.tag_scheme.parts:
            targets = self.tag_scheme.encode_entity("", 1) * len(words)
        for entity in entities:
            start, end = (bisect.bisect_left(starts, x) for x in (entity.start, entity.end))
            if start < end:
                targets[start:end] = self.tag_scheme.encode_entity(entity.label, end - start)
        return targets


@functools.lru_cache(maxsize=16)
def _create_tag_scheme(labels: tuple[Label, ...], strict: bool) -> TagScheme:
    return TagScheme(list(map(str, labels)), strict)


def _join_sentences(sentences: Sentences, tags: Sentences) -> tuple[list[str], list[list[Entity]]]:
    """Returns each sentence as a string, and its entities with character offsets."""
    sentences = [
        x.split() if isinstance(x, str) else list(x) for x in validate_text_list(sentences)
    ]
    tags = [
        x.split() if isinstance(x, str) else list(map(validate_text, x))
        for x in validate_text_list(tags)
    ]
    check_equal_lengths(sentences, tags)
    words = []
    for index, (sentence, row_tags) in enumerate(zip(sentences, tags, strict=True)):
        if len(sentence) != len(row_tags):
            raise ValueError(
                f"sentence {index} has {len(sentence)} words, but {len(row_tags)} tags"
            )
        ends = itertools.accumulate(len(word) + 1 for word in sentence)
        words.append(
            [WordSpan(0, end - 1 - len(x), end - 1) for x, end in zip(sentence, ends, strict=True)]
        )
    tag_ids = {tag: index for index, tag in enumerate(set(itertools.chain(*tags)))}
    spans = TagScheme(list(tag_ids)).find_spans(
        [[tag_ids[tag] for tag in row_tags] for row_tags in tags]
    )
    texts = list(map(" ".join, sentences))
    return texts, list(map(_create_entities, texts, words, spans))


def _create_entities(
    text: str, words: list[WordSpan], spans: list[tuple[str, int, int]]
) -> list[Entity]:
    offsets = [(label, words[first].start, words[last].end) for label, first, last in spans]
    return [Entity(text[start:end], label, start, end) for label, start, end in offsets]
