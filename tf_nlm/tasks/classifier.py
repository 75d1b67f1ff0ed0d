"""Text classification."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import Floats, Ids
from tf_nlm.common.validation import check_equal_lengths, validate_text_list
from tf_nlm.data.batches import Batch, BatchGenerator, create_shuffled_batches
from tf_nlm.data.examples import Labelled
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.inference.prediction import RowMetadata, add_row_metadata
from tf_nlm.metrics.monitor import Monitor
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.labels import Label, LabelIndex, check_are_classes, standardize_label
from tf_nlm.preprocessing.packing import Text, collate_windows
from tf_nlm.tasks.labeling_task import Encoder, LabelingTask


@dataclass(frozen=True)
class Accuracy:
    """The fraction of texts classified correctly, and the number of texts."""

    accuracy: float
    texts: int


@keras.saving.register_keras_serializable("tf_nlm")
class Classifier(LabelingTask):
    """Classifies texts, or pairs of texts. Calling it returns logits `[batch, labels]`.

    A text longer than `max_length` is split into windows, whose logits are averaged. With
    `truncation=True`, each method truncates it instead, as transformers does. See
    `tf_nlm.tasks.LabelingTask` for the arguments.

    >>> import tf_nlm
    >>> texts, labels = ["good film", "bad film"] * 8, ["yes", "no"] * 8
    >>> tokenizer = tf_nlm.text.WordTokenizer.train(texts)
    >>> classifier = Classifier(tf_nlm.models.BagOfWords(8), ["no", "yes"], tokenizer)
    >>> classifier.compile(keras.optimizers.Adam(0.1))
    >>> _ = classifier.fit(classifier.dataset(texts, labels, batch_size=4), epochs=3, verbose=0)
    >>> classifier.classify(["so bad", "so good"])
    ['no', 'yes']
    """

    example_type = Labelled
    monitor = Monitor("accuracy", "accuracies", greater_is_better=True)

    def __init__(
        self, encoder: Encoder, labels: Sequence[Label], *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(encoder, labels, *args, **kwargs)
        self.pooling = "max" if self.recurrent_width else self.network.pooling
        self.build_weights()

    @classmethod
    def infer_options(cls, options: Mapping[str, Any], examples: Iterable[Any]) -> dict[str, Any]:
        if options.get("labels"):
            return {}
        counts = Counter(str(standardize_label(example.label)) for example in examples)
        check_are_classes(counts)
        if len(counts) < 2:
            raise ValueError(
                f"a classifier needs two labels or more, and every text has {min(counts)}"
            )
        return {"labels": sorted(counts)}

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.classifier import ClassifierSignatures

        return ClassifierSignatures

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns float32 logits `[batch, labels]`."""
        vectors = self.encode_pooled(inputs, training)
        return ops.cast(self.head(self.dropout(vectors, training=training)), "float32")

    def get_default_metrics(self) -> list[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def dataset(
        self,
        texts: Iterable[Text],
        labels: Iterable[Label],
        batch_size: int = 32,
        shuffle: bool = True,
        truncation: bool = False,
    ) -> Any:
        """Creates a dataset for `fit`, `evaluate` and `predict`.

        Args:
            texts: Strings, or pairs of strings.
            labels: The label of each text, by name or index.
            batch_size: The maximum number of windows in a batch.
            shuffle: Whether to shuffle and bucket by length. Otherwise the input order is kept.
            truncation: Whether to truncate texts to `max_length` tokens.

        Raises:
            ValueError: If a label is unknown, or `texts` and `labels` differ in length.
        """
        return create_dataset(
            self.create_batch_generator(texts, labels, batch_size, truncation), shuffle
        )

    def create_batch_generator(
        self,
        texts: Iterable[Text],
        labels: Iterable[Label],
        batch_size: int,
        truncation: bool = False,
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        texts, classes = list(validate_text_list(texts)), self._encode_labels(labels)
        check_equal_lengths(texts, list(classes))
        windows = self.create_packer(truncation).encode(texts)

        def collate(indices: list[int]) -> Batch:
            batch = (
                collate_windows([windows[i] for i in indices]),
                classes[[windows[i].text_index for i in indices]],
            )
            metadata = [RowMetadata(windows[i].text_index, i, windows[i].weight) for i in indices]
            return add_row_metadata(batch, metadata)

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            lengths = [len(window.ids) for window in windows]
            return list(map(collate, create_shuffled_batches(lengths, batch_size, random)))

        return generate_batches

    def logits(self, texts: Iterable[Text], truncation: bool = False) -> Floats:
        """Returns logits `[texts, labels]`. With one label, as in a reranker, this is the score."""
        return self.map_texts(self.call, texts, truncation)

    def probabilities(self, texts: Iterable[Text], truncation: bool = False) -> Floats:
        """Returns class probabilities `[texts, labels]`.

        Raises:
            ValueError: If the model has only one label. Use `logits` instead.
        """
        self._check_multiple_labels()
        return np.asarray(ops.convert_to_numpy(ops.softmax(self.logits(texts, truncation))))

    def classify(self, texts: Iterable[Text], truncation: bool = False) -> list[Label]:
        """Returns the most probable label of each text.

        Args:
            texts: Strings, or pairs of strings.
            truncation: Whether to truncate texts to `max_length` tokens.

        Raises:
            ValueError: If the model has only one label. Use `logits` instead.
        """
        return [self.labels[i] for i in self.probabilities(texts, truncation).argmax(axis=1)]

    def measure(
        self, texts: Iterable[Text], labels: Iterable[Label], truncation: bool = False
    ) -> Accuracy:
        """Returns the accuracy of `classify` on `texts`, given their true `labels`."""
        texts, classes = list(validate_text_list(texts)), self._encode_labels(labels)
        check_equal_lengths(texts, list(classes))
        predicted = self.logits(texts, truncation).argmax(axis=1)
        return Accuracy(float(np.mean(predicted == classes)), len(texts))

    def _encode_labels(self, labels: Iterable[Label]) -> Ids:
        self._check_multiple_labels()
        return np.array(
            list(map(LabelIndex(self.labels).find, validate_text_list(labels))), np.int32
        )

    def _check_multiple_labels(self) -> None:
        if len(self.labels) < 2:
            raise ValueError("this model has one label, so it only gives a score: call logits")
