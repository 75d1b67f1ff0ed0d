"""Each task's main call, with inputs that were not used for tuning."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tf_nlm

CLASSIFIER = "a head on bert-base-uncased"


@functools.cache
def _load_shuffled(name: str, split: str) -> list[Any]:
    examples = list(tf_nlm.data.load(name, split))
    random.Random(0).shuffle(examples)
    return examples


def load_sentences() -> list[str]:
    return [example.text for example in _load_shuffled("sst2", "test")]


def load_prompts() -> list[str]:
    return [" ".join(text.split()[:6]) for text in load_sentences()]


def load_masked_sentences() -> list[str]:
    return [f"[MASK] {text.partition(' ')[2]}" for text in load_sentences()]


def load_words() -> list[str]:
    return [word for word in tf_nlm.zoo.load("word2vec-enwiki").words[100:] if word.isalpha()]


def load_german_sentences() -> list[str]:
    return [pair.source for pair in _load_shuffled("multi30k-de-en", "valid")]


def load_image_paths() -> list[Path]:
    return list(dict.fromkeys(pair.source for pair in _load_shuffled("flickr8k", "valid")))


def load_audio_paths() -> list[Path]:
    return [pair.source for pair in _load_shuffled("fsdd", "train")]


@dataclass(frozen=True)
class Case:
    model: str
    method_name: str
    """With hyphens for underscores, also the command name."""
    load_inputs: Callable[[], list[Any]]
    large_input_count: int
    signature: str = "serving_default"

    @property
    def name(self) -> str:
        return f"{self.model}: {self.method_name}"

    def load_model(self) -> Any:
        if self.model == CLASSIFIER:  # An untrained head does not affect the timing.
            return tf_nlm.tasks.Classifier(tf_nlm.zoo.load("bert-base-uncased"), ["no", "yes"])
        return tf_nlm.zoo.load(self.model)

    def call(self, model: Any, inputs: list[Any]) -> Any:
        if self.method_name == "detect":
            return list(map(model.detect, inputs))
        if self.method_name == "similar":
            return model.most_similar_batch(inputs)
        return getattr(model, self.method_name)(inputs)


CASES = [
    Case("ngram-ptb", "score", load_sentences, 872),
    Case("rnnlm-ptb", "score", load_sentences, 872),
    Case("rnnlm-ptb", "generate", load_prompts, 872, "generate"),
    Case("lstm-ptb", "score", load_sentences, 872),
    Case("lstm-ptb", "generate", load_prompts, 872, "generate"),
    Case("transformer-ptb", "score", load_sentences, 872),
    Case("gpt2", "score", load_sentences, 128),
    Case("gpt2", "generate", load_prompts, 128, "generate"),
    Case("bert-base-uncased", "fill_mask", load_masked_sentences, 128),
    Case(CLASSIFIER, "classify", load_sentences, 128),
    Case("elmo-wikitext2", "embed", load_sentences, 872),
    Case("bilstm-ner-wikigold", "tag", load_sentences, 872),
    Case("word2vec-enwiki", "similar", load_words, 2000),
    Case("seq2seq-multi30k-de-en", "translate", load_german_sentences, 500),
    Case("transformer-multi30k-de-en", "translate", load_german_sentences, 500),
    Case("caption-flickr8k", "caption", load_image_paths, 128),
    Case("ctc-fsdd", "transcribe", load_audio_paths, 1000),
    Case("trigger-fsdd", "detect", load_audio_paths, 1000),
]
