"""One preprocessor for each source modality of a `Seq2Seq`: text, image and audio."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.common.validation import validate_text
from tf_nlm.data.media import read_image
from tf_nlm.metrics import generation
from tf_nlm.ops.function_cache import FunctionCache
from tf_nlm.preprocessing.features import (
    extract_audio_features,
    extract_image_features,
    format_source_name,
)
from tf_nlm.preprocessing.packing import Packer
from tf_nlm.text.pretokenizers import SENTENCE_SPLIT_RULES, WHITESPACE_RULES, apply_rules
from tf_nlm.text.tokenizer import Tokenizer

MAX_AUDIO_SECONDS = 60
"""The limit for a decoder with attention, whose cost is quadratic in the length."""


def normalize_whitespace(text: str) -> str:
    return apply_rules(WHITESPACE_RULES, validate_text(text))


class SourcePreprocessor:
    """Converts each source to an array of ids or features, `[source_length, ...]`."""

    method_name: str

    def __init__(self, encoder: Any, function_cache: FunctionCache) -> None:
        self.encoder = encoder
        self.function_cache = function_cache

    def preprocess(self, sources: Sequence[Any]) -> Iterable[NDArray[Any]]:
        raise NotImplementedError

    def can_encode(self, source: Any) -> bool:
        return True

    def create_dummy_input(self) -> NDArray[Any]:
        return np.zeros((1, self.encoder.feature_width), np.float32)

    def describe_source(self, source: Any, array: NDArray[Any]) -> dict[str, Any]:
        """Returns the fields of an `Alignment` that describe `source`."""
        raise NotImplementedError

    def score(self, generate: Any, sources: Sequence[Any], targets: Sequence[str]) -> Any:
        """Scores the texts that `generate(sources)` returns against `targets`."""
        raise NotImplementedError


class TextPreprocessor(SourcePreprocessor):
    method_name = "translate"

    def __init__(
        self, encoder: Any, function_cache: FunctionCache, tokenizer: Tokenizer, max_length: int
    ) -> None:
        super().__init__(encoder, function_cache)
        self.tokenizer = tokenizer
        self.packer = Packer(tokenizer, max_length=None, truncation=False)
        self.max_length = min(max_length, encoder.max_length or max_length)

    def encode_text(self, text: str) -> NDArray[Any]:
        return self.packer.encode([normalize_whitespace(_validate_text_source(text))])[0].ids

    def preprocess(self, sources: Sequence[Any]) -> Iterable[NDArray[Any]]:
        return [
            self._encode_within_limit(text, index, len(sources))
            for index, text in enumerate(sources)
        ]

    def _encode_within_limit(self, text: str, index: int, text_count: int) -> NDArray[Any]:
        ids = self.encode_text(text)
        if len(ids) > self.max_length:
            raise ValueError(
                f"text {index + 1} of {text_count} has {len(ids)} tokens in one piece, from "
                f"{text[:30]!r} on, and the model takes {self.max_length}"
            )
        return ids

    @functools.cached_property
    def known_letter_pattern(self) -> str:
        """A regular expression for any letter or digit that occurs whole in some token."""
        characters = "".join(self.tokenizer.get_surface_forms())
        return f"[{''.join(sorted(filter(str.isalnum, set(characters + characters.upper()))))}]"

    def translate_sentences(
        self, generate: Callable[[list[str]], list[str]], texts: list[str]
    ) -> list[str]:
        """Splits `texts` into sentences, calls `generate` on them, and joins the results.

        A sentence with no known letter is copied, because the network would hallucinate.
        """
        has_known_letter = re.compile(self.known_letter_pattern).search
        split_texts, translatable = [], []
        for index, text in enumerate(texts):
            text = self.tokenizer.normalize_text(_validate_text_source(text))
            split_texts.append(apply_rules(SENTENCE_SPLIT_RULES, text).split("\n"))
            for sentence in filter(has_known_letter, split_texts[-1]):
                self._encode_within_limit(sentence, index, len(texts))
                translatable.append(sentence)
        translations = iter(generate(translatable))
        return [
            normalize_whitespace(
                " ".join(next(translations) if has_known_letter(x) else x for x in sentences)
            )
            for sentences in split_texts
        ]

    def can_encode(self, source: Any) -> bool:
        is_within_limit = len(self.encode_text(source)) <= self.max_length
        return is_within_limit and bool(normalize_whitespace(source))

    def create_dummy_input(self) -> NDArray[Any]:
        return self.encode_text("")

    def describe_source(self, source: Any, array: NDArray[Any]) -> dict[str, Any]:
        return {"source": format_tokens(self.tokenizer, array if array.ndim == 1 else array[:, 0])}

    def score(
        self, generate: Any, sources: Sequence[Any], targets: Sequence[str]
    ) -> generation.Bleu:
        return generation.compute_translation_bleu(generate(sources), targets)


class ImagePreprocessor(SourcePreprocessor):
    method_name = "caption"

    def preprocess(self, sources: Sequence[Any]) -> Iterable[NDArray[Any]]:
        """Reads each distinct image once, although it may occur once per caption."""
        distinct = list(dict.fromkeys(sources))
        features = extract_image_features(self.function_cache, self.encoder, distinct)
        if len(distinct) == len(sources):
            return features
        return map(dict(zip(distinct, features, strict=True)).__getitem__, sources)

    def describe_source(self, source: Any, array: NDArray[Any]) -> dict[str, Any]:
        grid_size = math.isqrt(len(array))
        image = ops.convert_to_numpy(self.encoder.resize_image(read_image(source)))
        cells = [f"{row},{column}" for row in range(grid_size) for column in range(grid_size)]
        return {"source": cells, "image": image.clip(0, 255).astype(np.uint8)}

    def score(
        self, generate: Any, sources: Sequence[Any], targets: Sequence[str]
    ) -> generation.Bleu:
        references = generation.group_by_key(sources, targets)
        return generation.compute_caption_bleu(
            generate(list(references)), list(references.values())
        )


class AudioPreprocessor(SourcePreprocessor):
    method_name = "transcribe"

    def preprocess(self, sources: Sequence[Any]) -> Iterable[NDArray[Any]]:
        for index, audio in enumerate(sources):
            features = extract_audio_features(self.function_cache, self.encoder, audio)
            if len(features) * self.encoder.step_seconds > MAX_AUDIO_SECONDS + 1:
                raise ValueError(
                    f"{format_source_name(audio, index)} is longer than the {MAX_AUDIO_SECONDS} "
                    "seconds that a decoder with attention takes; a SpeechRecognizer has no limit"
                )
            yield features

    def describe_source(self, source: Any, array: NDArray[Any]) -> dict[str, Any]:
        return {"source": [f"{step * self.encoder.step_seconds:.2f}" for step in range(len(array))]}

    def score(
        self, generate: Any, sources: Sequence[Any], targets: Sequence[str]
    ) -> generation.ErrorRates:
        return generation.compute_error_rates(generate(sources), targets)


def _validate_text_source(source: Any) -> str:
    if isinstance(source, os.PathLike):
        raise ValueError(f"this model reads text, and the sources are files, such as {source}")
    return validate_text(source)


def format_tokens(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    tokens = tokenizer.convert_ids_to_tokens(ids)
    return [tokenizer.join([token]).strip() or token for token in tokens]
