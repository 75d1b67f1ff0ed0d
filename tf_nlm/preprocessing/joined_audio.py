"""Concatenates short recordings into longer ones, for speech recognition tasks."""

from collections.abc import Callable, Iterable
from typing import Any

from tf_nlm.data.batches import BatchGenerator
from tf_nlm.data.examples import unzip_examples
from tf_nlm.data.mixing import Mixer


def create_joined_batches(
    create_batches: Callable[[Iterable[Any]], BatchGenerator], pairs: Iterable[Any], max_joined: int
) -> BatchGenerator:
    """Joins up to `max_joined` recordings, with new gaps and noise in each epoch. 0 joins none."""
    unjoined_batches = create_batches(pairs)  # This also names the file of an invalid recording.
    if not max_joined:
        return unjoined_batches
    mixer = _create_mixer(pairs, max_joined)
    return lambda random: create_batches([x.pair for x in mixer.streams(random)])(random)


def join_recordings(pairs: Iterable[Any], max_joined: int) -> Iterable[Any]:
    """Returns deterministic concatenations without noise, for evaluation."""
    if not max_joined:
        return pairs
    return [stream.pair for stream in _create_mixer(pairs, max_joined).streams(distorted=False)]


def _create_mixer(pairs: Iterable[Any], max_joined: int) -> Mixer:
    sounds, transcripts = unzip_examples(pairs)
    return Mixer(sounds, transcripts, max_joined)
