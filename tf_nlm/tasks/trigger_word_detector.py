"""Trigger word detection (keyword spotting) in streaming audio."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_equal_lengths, validate_text_list
from tf_nlm.data.batches import Batch, BatchGenerator, create_shuffled_batches
from tf_nlm.data.examples import Pair, matches_keyword
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.data.media import AudioInput, read_audio_blocks
from tf_nlm.data.mixing import MixedAudio, Mixer
from tf_nlm.losses.cross_entropy import SparseCategoricalCrossentropy
from tf_nlm.models.audio_rnn import AudioRNN
from tf_nlm.models.network import Network
from tf_nlm.ops.function_cache import Signature
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.features import (
    StreamingFeatureExtractor,
    collate_sources,
    validate_source_list,
)
from tf_nlm.preprocessing.packing import pad_sequences
from tf_nlm.tasks.audio_task import AudioTask

WORDS_PER_STREAM = 8
POSITIVE_WINDOW_SECONDS = 0.2
"""The span labeled positive after the word's end. One step would be outweighed by negatives."""
IGNORE_MARGIN_SECONDS = 0.09
"""The unlabeled span on either side of the positive window, since a word's end is imprecise."""
REFRACTORY_SECONDS = 0.15
"""How long the probability must stay below the threshold before the next detection."""
MAX_LATENCY_SECONDS = 0.4
"""In `measure`, a detection is correct from the word's start until this long after its end."""


@dataclass(frozen=True)
class Detections:
    """The recall, and the counts of false alarms, trigger word occurrences and other words."""

    recall: float
    false_alarms: int
    occurrences: int
    other_words: int


@keras.saving.register_keras_serializable("tf_nlm")
class TriggerWordDetector(AudioTask):
    """Detects a spoken word in streaming audio.

    Calling it on a batch of its `dataset` returns logits `[batch, steps, 2]`, where class 1 means
    that the word has just ended.

    Args:
        network: A `tf_nlm.models.AudioRNN` that is not bidirectional.
        word: The trigger word as written in transcripts, case-insensitive.
        threshold: The minimum probability of a detection.

    Raises:
        ValueError: If `network` is bidirectional, or `threshold` is not strictly between 0 and 1.
    """

    example_type = Pair

    def __init__(self, network: AudioRNN, word: str, threshold: float = 0.5, **kwargs: Any) -> None:
        if getattr(network, "bidirectional", False):
            raise ValueError(
                "a streaming detector needs a causal `network`: set bidirectional to false"
            )
        if not 0 < threshold < 1:
            raise ValueError(f"threshold must lie between 0 and 1, not {threshold}")
        super().__init__(network, 2, **kwargs)
        self.word = str(word)
        self.threshold = threshold

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.trigger_word_detector import TriggerWordSignatures

        return TriggerWordSignatures

    def get_task_config(self) -> dict[str, Any]:
        return {"word": self.word, "threshold": self.threshold}

    # ---- Training ----

    @classmethod
    def stratify_examples(cls, options: Mapping[str, Any], examples: list[Any]) -> list[list[Any]]:
        if not (word := str(options.get("word", ""))):
            return [examples]
        positives = [pair for pair in examples if matches_keyword(pair.target, word)]
        negatives = [pair for pair in examples if not matches_keyword(pair.target, word)]
        if min(len(positives), len(negatives)) < 2:
            raise ValueError(
                f"a detector needs recordings of {word!r} and of other sounds, and there are "
                f"{len(positives)} and {len(negatives)}; choose the word with --set word=WORD"
            )
        return [positives, negatives]

    @classmethod
    def get_tokenizer_texts(
        cls, network: Network, examples: Iterable[Any]
    ) -> dict[str, Iterable[str]]:
        return {}

    def get_default_loss(self) -> Any:
        return SparseCategoricalCrossentropy(ignore_class=IGNORE)

    def dataset(
        self,
        sounds: Iterable[AudioInput],
        words: Iterable[str],
        batch_size: int = 16,
        shuffle: bool = True,
    ) -> Any:
        """Creates a dataset for `fit` and `evaluate` by mixing recordings into audio streams.

        Args:
            sounds: Files or `tf_nlm.data.Sound` objects, of the trigger word and of other audio.
            words: The transcript of each recording.
            batch_size: The maximum number of streams in a batch.
            shuffle: Whether to remix the recordings and noise for each epoch.

        Raises:
            ValueError: If the counts differ, or no transcript matches `word`.
        """
        return create_dataset(self.create_batch_generator(sounds, words, batch_size), shuffle)

    def create_batch_generator(
        self, sounds: Iterable[AudioInput], words: Iterable[str], batch_size: int
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        mixer = self._create_mixer(sounds, words)

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            streams = mixer.streams(random)
            features = [self.features(stream.sound) for stream in streams]
            labels = list(map(self._create_step_labels, streams, map(len, features)))
            return [
                (
                    collate_sources([features[i] for i in indices]),
                    pad_sequences([labels[i] for i in indices], IGNORE),
                )
                for indices in create_shuffled_batches(list(map(len, features)), batch_size, random)
            ]

        return generate_batches

    def is_trigger_word(self, text: str) -> bool:
        """Returns whether `text` matches `word`, ignoring case and punctuation."""
        return matches_keyword(text, self.word)

    def _create_mixer(self, sounds: Iterable[AudioInput], words: Iterable[str]) -> Mixer:
        sounds, words = list(validate_source_list(sounds)), list(validate_text_list(words))
        check_equal_lengths(sounds, words, "words")
        if not any(map(self.is_trigger_word, words)):
            raise ValueError(f"none of the {len(words)} recordings is of the word {self.word!r}")
        return Mixer(sounds, words, WORDS_PER_STREAM)

    def _create_step_labels(self, stream: MixedAudio, step_count: int) -> Any:
        ends = np.array([word.end for word in stream.words if self.is_trigger_word(word.text)])
        elapsed = (np.arange(step_count)[:, None] + 1) * self.network.step_seconds - ends
        distance = np.maximum(-elapsed, elapsed - POSITIVE_WINDOW_SECONDS).min(
            axis=1, initial=np.inf
        )
        return np.select([distance <= 0, distance <= IGNORE_MARGIN_SECONDS], [1, IGNORE], 0)

    # ---- Detection ----

    def detect(self, wav_path: AudioInput) -> list[float]:
        """Returns the word's end times in seconds, for a file or a `tf_nlm.data.Sound`."""
        sample_rate, blocks = read_audio_blocks(wav_path)
        listener = self.listen(sample_rate)
        return [
            time
            for block in listener.extractor.append_trailing_silence(blocks)
            for time in listener.hear(block)
        ]

    def listen(self, rate: int) -> "Listener":
        """Returns a `Listener` for audio that arrives in chunks, as from a microphone.

        Args:
            rate: The sample rate in Hz.
        """
        return Listener(self, rate)

    def measure(self, sounds: Iterable[AudioInput], words: Iterable[str]) -> Detections:
        """Returns detection scores on the recordings, joined with gaps and without noise."""
        return self.measure_streams(self._create_mixer(sounds, words).streams(distorted=False))

    def measure_streams(self, streams: Iterable[MixedAudio]) -> Detections:
        """Returns detection scores on `streams` whose word timestamps are known."""
        hits = false_alarms = occurrences = word_count = 0
        for stream in streams:
            times = self.detect(stream.sound)
            for word in (word for word in stream.words if self.is_trigger_word(word.text)):
                if matches := [
                    time for time in times if word.start <= time <= word.end + MAX_LATENCY_SECONDS
                ]:
                    times.remove(matches[0])
                    hits += 1
                occurrences += 1
            false_alarms += len(times)
            word_count += len(stream.words)
        return Detections(
            hits / max(occurrences, 1), false_alarms, occurrences, word_count - occurrences
        )

    def initial_state(self) -> list[Tensor]:
        """Returns the initial state of `detect_onsets`: recent probabilities and the RNN state."""
        refractory_steps = max(1, round(REFRACTORY_SECONDS / self.network.step_seconds))
        return [ops.zeros((refractory_steps,), "float32"), *self.network.stack.initial_state(1)]

    def detect_onsets(
        self, features: Tensor, threshold: Tensor, *state: Tensor
    ) -> tuple[Tensor, Any]:
        """Finds the steps at which the probability first reaches `threshold`.

        Args:
            features: The audio features of one chunk, `[steps, features]`.
            threshold: A scalar probability.
            *state: The result of `initial_state`, or the state from the preceding call.

        Returns:
            A Boolean tensor `[steps]`, and the next state.
        """
        hidden, network_state = self.network(features[None], list(state[1:]))
        probabilities = ops.softmax(ops.cast(self.head(hidden[0]), "float32"))[:, 1]
        history = ops.concatenate([state[0], probabilities])
        window_length = state[0].shape[0]
        preceding = ops.stack(
            [history[start : start - window_length] for start in range(window_length)]
        )
        is_onset = ops.logical_and(
            probabilities >= threshold, ops.max(preceding, axis=0) < threshold
        )
        return is_onset, [history[-window_length:], *network_state]


class Listener:
    """A streaming detector whose results equal those of `detect` for any chunking of the audio."""

    def __init__(self, detector: TriggerWordDetector, rate: int) -> None:
        network = detector.network
        self._state = detector.function_cache.get_function("start", detector.initial_state, [])()
        signature: Signature = [
            ((None, network.feature_width), "float32"),
            ((), "float32"),
            *((tuple(x.shape), keras.backend.standardize_dtype(x.dtype)) for x in self._state),
        ]
        self._detect_onsets = detector.function_cache.get_function(
            "detect_onsets", detector.detect_onsets, signature
        )
        self.extractor = StreamingFeatureExtractor(detector.function_cache, network, rate)
        self._threshold = np.float32(detector.threshold)
        self._step_seconds = network.step_seconds
        self._step_count = 0

    def hear(self, samples: Any) -> list[float]:
        """Processes the next chunk of audio.

        Args:
            samples: Samples in the format of `tf_nlm.data.Sound`.

        Returns:
            The times of new detections, in seconds since the start of the stream.
        """
        features = self.extractor.process_chunk(samples)
        if not len(features):
            return []
        is_onset, self._state = self._detect_onsets(features, self._threshold, *self._state)
        steps = np.flatnonzero(ops.convert_to_numpy(is_onset)) + self._step_count + 1
        self._step_count += len(features)
        return [round(step * self._step_seconds, 2) for step in steps.tolist()]

    def finish(self) -> list[float]:
        """Appends silence and returns any detection of a word at the end of the stream."""
        return self.hear(self.extractor.create_trailing_silence())
