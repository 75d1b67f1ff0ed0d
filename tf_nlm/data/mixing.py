"""Concatenates recordings of words into streams, with gaps and, for training, with noise."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules are slow to import, and so load on first use.

from tf_nlm.common.validation import check_positive
from tf_nlm.data.examples import Pair, Sound
from tf_nlm.data.media import AudioInput, Samples, read_sound

GAP_SECONDS = (0.03, 0.5)
LONG_GAP_SECONDS, LONG_GAP_PROBABILITY = (0.5, 2.5), 0.05
BURST_PROBABILITY = 0.15
"""The fraction of gaps with a noise burst, so that a model does not detect any sound as a word."""
TRIM_PROBABILITY = 0.4
"""The fraction of streams that start and end with a word, as a trimmed recording does."""
PEAK_DECIBELS = (-40.0, 0.0)
NOISE_DECIBELS, NOISE_PROBABILITY = (-60.0, -18.0), 0.7
"""The noise level is relative to the peak amplitude of the words."""
MIN_NOISE_ONLY_INTERVAL = 7
"""The minimum number of streams with words between two noise-only streams."""
SPEED_RANGE = (0.87, 1.13)


class TimedWord(NamedTuple):
    """A word, with its start and end times in seconds."""

    text: str
    start: float
    end: float


class MixedAudio(NamedTuple):
    """A mixed audio stream and the words in it."""

    sound: Sound
    words: list[TimedWord]

    @property
    def pair(self) -> Pair:
        """The audio with its transcript."""
        return Pair(self.sound, " ".join(word.text for word in self.words if word.text))


class Mixer:
    """Mixes transcribed recordings into streams. Each call of `streams` uses each recording once.

    Args:
        sounds: The recordings, as paths or `Sound`s.
        texts: The transcript of each recording.
        most_words: The maximum number of recordings in a stream.

    >>> beep = Sound(np.sin(np.arange(800.0)), 8000)
    >>> streams = Mixer([beep] * 3, ["a", "b", "c"], most_words=2).streams(distorted=False)
    >>> [len(stream.words) for stream in streams]
    [1, 2]
    """

    def __init__(self, sounds: Iterable[AudioInput], texts: Iterable[str], most_words: int) -> None:
        check_positive(most_words=most_words)
        recordings = list(map(read_sound, sounds))
        self.rate = max(sound.rate for sound in recordings)
        self.clips = [scipy.signal.resample_poly(x.samples, self.rate, x.rate) for x in recordings]
        self.texts = list(texts)
        self.most_words = most_words

    def streams(
        self, random: np.random.Generator | None = None, distorted: bool = True
    ) -> list[MixedAudio]:
        """Returns streams of 1, 2, ..., `most_words` recordings, cyclically; their count is fixed.

        Args:
            random: The random generator. Without it, the result is deterministic.
            distorted: Whether to augment the level, speed, spectral tilt and noise of the streams,
                and to add noise-only streams.
        """
        random = random or np.random.default_rng(0)
        order, streams = random.permutation(len(self.clips)).tolist(), []
        cycle_length = max(self.most_words, MIN_NOISE_ONLY_INTERVAL)
        word_counts = [1 + index % self.most_words for index in range(cycle_length)]
        sizes = itertools.cycle([0, *word_counts] if distorted else word_counts)
        while order:
            clip_indices = [order.pop() for _ in range(min(next(sizes), len(order)))]
            streams.append(self._create_stream(clip_indices, random, distorted))
        return streams

    def _create_stream(
        self, clip_indices: Sequence[int], random: np.random.Generator, augment: bool
    ) -> MixedAudio:
        # Declaring another sample rate changes the speed and the pitch.
        sample_rate = round(self.rate * random.uniform(*SPEED_RANGE)) if augment else self.rate
        peak = _decibels_to_amplitude(random.uniform(*PEAK_DECIBELS))
        burst_peak = peak if augment else 0
        segments, words = list(self._generate_gap(random, burst_peak)), []
        is_trimmed = augment and bool(clip_indices) and random.random() < TRIM_PROBABILITY
        segments = [] if is_trimmed else segments
        for index in clip_indices:
            clip, offset = self.clips[index], sum(map(len, segments))
            start, end = (np.array(_find_speech_bounds(clip, self.rate)) + offset) / sample_rate
            words.append(TimedWord(self.texts[index], float(start), float(end)))
            if augment:
                clip = clip * (peak * random.uniform(0.4, 1) / np.abs(clip).max(initial=1e-4))
            segments.append(clip)
            if not is_trimmed or index != clip_indices[-1]:
                segments.extend(self._generate_gap(random, burst_peak))
        samples = np.concatenate(segments)
        if augment:
            if not clip_indices:
                samples = np.resize(samples, len(samples) + random.integers(2 * sample_rate))
            samples = scipy.signal.lfilter([1, random.uniform(-0.8, 0.8)], [1], samples)
            if not clip_indices or random.random() < NOISE_PROBABILITY:
                level = random.uniform(*NOISE_DECIBELS) if clip_indices else random.uniform(-30, 0)
                samples += create_noise(len(samples), random) * peak * _decibels_to_amplitude(level)
        return MixedAudio(Sound(samples.astype(np.float32), sample_rate), words)

    def _generate_gap(self, random: np.random.Generator, burst_peak: float) -> Iterator[Samples]:
        is_long = burst_peak and random.random() < LONG_GAP_PROBABILITY
        seconds = random.uniform(*(LONG_GAP_SECONDS if is_long else GAP_SECONDS))
        yield np.zeros(round(seconds * self.rate), np.float32)
        if burst_peak and random.random() < BURST_PROBABILITY:
            length = round(random.uniform(0.02, 0.5) * self.rate)
            envelope = np.hanning(length) ** random.uniform(0, 2) * random.uniform(0.05, 0.4)
            yield (create_noise(length, random) * envelope * burst_peak).astype(np.float32)
            yield from self._generate_gap(random, 0)


def create_noise(length: int, random: np.random.Generator) -> Samples:
    """Returns noise with a standard deviation of 1 and a random color, from blue to brown."""
    size = scipy.fft.next_fast_len(max(length, 2), real=True)
    spectrum = scipy.fft.rfft(random.standard_normal(size, np.float32))
    spectrum *= np.linspace(0.01, 1, len(spectrum), dtype=np.float32) ** random.uniform(-1, 0.3)
    samples = scipy.fft.irfft(spectrum, size)
    return np.asarray(samples[:length] / samples.std(), np.float32)


def _find_speech_bounds(clip: Samples, sample_rate: int) -> tuple[int, int]:
    """Returns the sample range from the first to the last 10 ms frame within 25 dB of the peak."""
    frame_length = sample_rate // 100
    padding = frame_length - len(clip) % frame_length
    frames = np.pad(clip, (0, padding), "edge" if len(clip) else "constant")
    powers = frames.reshape(-1, frame_length).var(axis=1)
    active_frames = np.flatnonzero(powers >= powers.max() * _decibels_to_amplitude(-25) ** 2)
    return active_frames[0] * frame_length, min((active_frames[-1] + 1) * frame_length, len(clip))


def _decibels_to_amplitude(decibels: float) -> float:
    return float(10 ** (decibels / 20))
