"""A plugin task that predicts one number for each text.

With this module in `$TF_NLM_PLUGINS`, a recipe names it as `name = "example>Regressor"`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_nlm import data, models, serving, tasks, text


@dataclass(frozen=True)
class Correlation:
    pearson: float


@keras.saving.register_keras_serializable("example")
class Regressor(tasks.TextTask):
    example_type = data.Labelled
    monitor = tasks.Monitor("pearson", "correlations", greater_is_better=True)

    def __init__(self, network: models.Network, tokenizer: text.Tokenizer, **kwargs: Any) -> None:
        super().__init__(network, tokenizer, **kwargs)
        self.head = keras.layers.Dense(1)
        self.build_weights()

    def call(self, inputs: Any, training: bool = False) -> Any:
        return self.head(self.encode_pooled(inputs, training))

    def get_default_loss(self) -> Any:
        return keras.losses.MeanSquaredError()

    def create_batches(self, examples: Iterable[data.Labelled], config: Any) -> Any:
        texts, labels = zip(*examples, strict=True)
        targets = np.array(labels, np.float32)[:, None]

        def generate_batches(random: np.random.Generator | None) -> list[Any]:
            order = random.permutation(len(texts)) if random else np.arange(len(texts))
            batches = np.split(order, range(config.batch_size, len(order), config.batch_size))
            return [(self.inputs([texts[i] for i in batch]), targets[batch]) for batch in batches]

        return generate_batches

    def score(self, texts: Iterable[str]) -> Any:
        return self.map_texts(self.call, texts, truncation=False)[:, 0]

    def measure(self, texts: Iterable[str], labels: Iterable[str]) -> Correlation:
        targets = np.array(list(labels), np.float32)
        return Correlation(float(np.corrcoef(self.score(texts), targets)[0, 1]))

    def get_signatures_class(self) -> type:
        return RegressorSignatures


class RegressorSignatures(serving.EmbedderSignatures):
    def get_methods(self) -> dict[str, Any]:
        return {"serving_default": self._score}

    def _score(self, text: Any) -> dict[str, Any]:
        text, status = self.validate_text(text)
        scores = self.create_windows(text).average(self.model.call)[:, 0]
        return serving.attach_status(status, score=scores)
