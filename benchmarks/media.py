"""Captions, speech and the trigger word: `python -m benchmarks.media [--tables NAME ...]`."""

import dataclasses
import functools
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal
import soundfile

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables
from benchmarks.served import load_signature
from tf_nlm.data import Pair, Sound
from tf_nlm.data.mixing import MixedAudio, Mixer, create_noise
from tf_nlm.metrics.generation import compute_caption_bleu, group_by_key

HELD_OUT_SPEAKER = "theo"
MAX_WORDS, AUDIO_SECONDS = 7, 60


def create_streams(pairs: Sequence[Any], distorted: bool = False) -> list[MixedAudio]:
    recordings, texts = zip(*pairs, strict=True)
    return Mixer(recordings, texts, MAX_WORDS).streams(distorted=distorted)


def measure_word_error_rate(model: Any, streams: list[MixedAudio], **options: Any) -> str:
    rates = model.measure(*zip(*(stream.pair for stream in streams), strict=True), **options)
    return f"{rates.word_error_rate:.2%} of {rates.words}"


def measure_captions() -> Rows:
    model = tf_nlm.zoo.load("caption-flickr8k")
    references = group_by_key(*zip(*tf_nlm.data.load("flickr8k", "test"), strict=True))
    texts = model.caption(references)
    # A caption depends only on its image, so shuffling the captions equals shuffling the images.
    for name, captions in (
        ("own", texts),
        ("shuffled", random.Random(0).sample(texts, len(texts))),
    ):
        yield {
            "images": name,
            "BLEU-4": compute_caption_bleu(captions, list(references.values())).bleu,
        }


def measure_speech() -> Rows:
    model, test = tf_nlm.zoo.load("ctc-fsdd"), tf_nlm.data.load("fsdd", "test")
    for name, streams in (
        ("clean", create_streams(test)),
        ("distorted", create_streams(test, True)),
    ):
        errors = {
            f"{n} beams": measure_word_error_rate(model, streams, num_beams=n) for n in (1, 8)
        }
        yield {"strings": name, **errors}


def measure_held_out_speaker() -> Rows:
    """Retrains the recipe without `HELD_OUT_SPEAKER`."""
    splits = [tf_nlm.data.load("fsdd", split) for split in ("train", "valid", "test")]

    def filter_by_speaker(pairs: list[Pair], is_held_out: bool) -> list[Pair]:
        return [
            pair for pair in pairs if (f"_{HELD_OUT_SPEAKER}_" in str(pair.source)) == is_held_out
        ]

    train, valid, test = (filter_by_speaker(pairs, False) for pairs in splits)
    overrides = {"most_joined": MAX_WORDS, "top_frequency": 3800}
    with tempfile.TemporaryDirectory() as output_directory:
        tf_nlm.training.train(
            "ctc-fsdd", output_directory, train=train, valid=valid, overrides=overrides
        )
        model = tf_nlm.zoo.load(output_directory)
    held_out_pairs = [pair for pairs in splits for pair in filter_by_speaker(pairs, True)]
    for name, pairs in (("the other five", test), (HELD_OUT_SPEAKER, held_out_pairs)):
        yield {
            "speakers": name,
            "word errors": measure_word_error_rate(model, create_streams(pairs)),
        }


def measure_trigger() -> Rows:
    model, test = tf_nlm.zoo.load("trigger-fsdd"), tf_nlm.data.load("fsdd", "test")
    generator = np.random.default_rng(0)
    levels = np.r_[0, np.geomspace(1e-4, 0.3, 59)]
    noise = np.concatenate(
        [create_noise(8000 * 60, generator) * level for level in generator.permutation(levels)]
    )
    for name, streams in (
        ("clean", create_streams(test)),
        ("distorted", create_streams(test, True)),
        ("an hour of noise and silence", [MixedAudio(Sound(noise, 8000), [])]),
    ):
        detections = dataclasses.asdict(model.measure_streams(streams))
        yield {"streams": name, **detections, "recall": f"{detections['recall']:.3f}"}


def measure_speed() -> Rows:
    models = [tf_nlm.zoo.load(name) for name in ("trigger-fsdd", "ctc-fsdd")]
    waveforms = [
        stream.sound.samples for stream in create_streams(tf_nlm.data.load("fsdd", "test"))
    ]

    def detect_in_chunks(audio: Sound) -> None:
        listener = models[0].listen(audio.rate)
        for chunk in np.split(audio.samples, 10 * AUDIO_SECONDS):
            listener.hear(chunk)

    with tempfile.TemporaryDirectory() as directory:
        detect, transcribe = (
            load_signature(tf_nlm.serving.export(x, directory), "serving_default") for x in models
        )
        for sample_rate in (8000, 48_000):
            samples = scipy.signal.resample_poly(
                np.concatenate(waveforms)[: 8000 * AUDIO_SECONDS], sample_rate, 8000
            )
            soundfile.write(path := Path(directory, "audio.wav"), samples, sample_rate)
            steps: dict[str, Any] = {
                "detect": functools.partial(models[0].detect, path),
                "in chunks of 0.1 s": functools.partial(
                    detect_in_chunks, Sound(samples, sample_rate)
                ),
                "exported": functools.partial(detect, [path]),
                "transcribe": functools.partial(models[1].transcribe, [path]),
                "transcribe, exported": functools.partial(transcribe, [path]),
            }
            times = measure_milliseconds(steps, rounds=3)
            yield {
                "hertz": sample_rate,
                **{name: f"{AUDIO_SECONDS * 1e3 / x:.0f}x" for name, x in times.items()},
            }


if __name__ == "__main__":
    print_selected_tables(
        __doc__,
        captions=("caption-flickr8k on the test split", measure_captions),
        speech=("Word errors of ctc-fsdd on the test recordings", measure_speech),
        speaker=("The same recipe without one speaker", measure_held_out_speaker),
        trigger=("trigger-fsdd on the test recordings", measure_trigger),
        speed=(f"Speed relative to real time, on {AUDIO_SECONDS} s of speech", measure_speed),
    )
