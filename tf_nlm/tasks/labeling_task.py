"""The base class of the tasks that add a classification head to a text encoder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE, Floats
from tf_nlm.common.validation import validate_text_list
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.recurrent_stack import RecurrentStack
from tf_nlm.models.network import Network
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.labels import Label, LabelIndex, standardize_label
from tf_nlm.tasks.embedder import Embedder
from tf_nlm.tasks.network_task import DEFAULT_LEARNING_RATE
from tf_nlm.tasks.text_task import TextTask, standardize_inputs
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.vectors.word_vectors import WordVectors

Encoder = TextTask | WordVectors | Network


class LabelingTask(TextTask):
    """The base class of `Classifier` and `Tagger`: an encoder with a linear head.

    `compile` needs no loss, and `fit` needs no `compile`: it then uses Adam with `learning_rate`.

    Args:
        encoder: A model, such as one from the zoo, whose network is copied and so is not modified;
            or `WordVectors`; or a new network.
        labels: The class labels, in the order of the logits.
        tokenizer: Required if `encoder` is a network, and not allowed otherwise.
        frozen: Whether to freeze the encoder. ELMo's scalar mix of layers remains trainable.
        recurrent_width: If not 0, the width of a bidirectional LSTM on the encoder's output.
        dropout: The dropout rate on the inputs of that LSTM and of the head.
        max_length: The maximum number of tokens in a window. Defaults to that of the network.

    Raises:
        TypeError: If `tokenizer` is missing for a network, or is passed with another `encoder`.
        ValueError: If `labels` is empty or has duplicates.
    """

    def __init__(
        self,
        encoder: Encoder,
        labels: Sequence[Label],
        tokenizer: Tokenizer | None = None,
        frozen: bool = False,
        recurrent_width: int = 0,
        dropout: float = 0.1,
        max_length: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(encoder, WordVectors):
            encoder = Embedder.from_vectors(encoder)
        source = encoder if isinstance(encoder, TextTask) else None
        if (source is None) == (tokenizer is None):
            raise TypeError(
                "`tokenizer` is required if `encoder` is a network, and not allowed otherwise. "
                f"Received: encoder={type(encoder).__name__}, tokenizer={type(tokenizer).__name__}"
            )
        network = encoder
        if source is not None:
            network, tokenizer = source.copy_network(), source.tokenizer
        assert tokenizer is not None
        super().__init__(network, tokenizer, max_length, **kwargs)
        self.labels = tuple(map(standardize_label, validate_text_list(labels)))
        if not self.labels:
            raise ValueError("`labels` must contain at least one label")
        if len(set(self.labels)) < len(self.labels):
            raise ValueError(f"the labels repeat {Counter(self.labels).most_common(1)[0][0]!r}")
        self._class_weights: Floats | None = None
        self.frozen = frozen
        self.recurrent_width = recurrent_width
        policy = self.dtype_policy
        self.dropout = keras.layers.Dropout(dropout, dtype=policy)
        if recurrent_width:
            self.stack = RecurrentStack("lstm", [recurrent_width], bidirectional=True, dtype=policy)
        self.head = Linear(len(self.labels), dtype=policy)

    def build_weights(self) -> None:
        """Builds the layers and applies `frozen`. A subclass calls this after setting `pooling`."""
        super().build_weights()
        if self.frozen:
            self.network.freeze()
        self.network.freeze_heads(keeps_pooler=self.pooling == "pooler")

    @property
    def learning_rate(self) -> float:
        return DEFAULT_LEARNING_RATE if self.frozen else super().learning_rate

    def get_task_config(self) -> dict[str, Any]:
        return {
            "labels": list(self.labels),
            "frozen": self.frozen,
            "recurrent_width": self.recurrent_width,
            "dropout": self.dropout.rate,
            "max_length": self.max_length,
        }

    def encode(self, inputs: Any, training: bool = False) -> Tensor:
        hidden = super().encode(inputs, training and not self.frozen)
        if not self.recurrent_width:
            return hidden
        hidden = self.dropout(hidden, training=training)
        mask = standardize_inputs(inputs)["padding_mask"]
        return self.stack(hidden, mask=mask, training=training)[0]

    def get_default_loss(self) -> Any:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=IGNORE)

    def supports_labels(self, labels: Sequence[str]) -> bool:
        """Returns whether the head can be fine-tuned on examples with these `labels`."""
        return set(labels) <= set(map(str, self.labels))

    def find_classes(self, label: Any) -> list[int]:
        """Returns the class indices that `label`, a key of `class_weight`, refers to."""
        return [LabelIndex(self.labels).find(label)]

    def fit(
        self, *args: Any, class_weight: Mapping[Any, float] | None = None, **kwargs: Any
    ) -> Any:
        """Trains as `keras.Model.fit` does.

        Args:
            class_weight: Loss weights keyed by label. A `Tagger` applies them per word.

        Raises:
            ValueError: If a key is not a label, or a weight is negative or not finite.
        """
        if not class_weight:
            return super().fit(*args, **kwargs)
        weights = np.ones(len(self.labels), np.float32)
        for label, weight in class_weight.items():
            if not 0 <= weight < np.inf:
                raise ValueError(
                    f"`class_weight` must be finite and at least 0. Received: {label!r}: {weight}"
                )
            weights[self.find_classes(label)] = weight
        # The weights are constants of the training step, which is therefore traced again.
        self._class_weights, self.train_function = weights, None
        try:
            return super().fit(*args, **kwargs)
        finally:
            self._class_weights, self.train_function = None, None

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        if training and self._class_weights is not None:
            if sample_weight is not None:
                raise ValueError("pass either `class_weight` or sample weights, not both")
            is_one_hot = len(y.shape) == len(y_pred.shape) and y.shape[-1] != 1
            classes = ops.argmax(y, axis=-1) if is_one_hot else ops.maximum(ops.cast(y, "int32"), 0)
            sample_weight = ops.take(self._class_weights, classes)
        return super().compute_loss(x, y, y_pred, sample_weight, training)
