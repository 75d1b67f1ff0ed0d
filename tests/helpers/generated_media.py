"""Audio and images for tests that need valid files, but no speech and no photograph."""

import numpy as np
import scipy.signal
import soundfile
from PIL import Image

SAMPLE_RATE = 8000


def create_sweep(seconds, start_frequency=200, end_frequency=3000):
    """Returns a frequency sweep over white noise, so that every mel band has power."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    sweep = scipy.signal.chirp(times, start_frequency, seconds, end_frequency)
    return 0.3 * sweep + np.random.default_rng(0).normal(0, 0.02, len(times))


def write_recordings(path, words, count):
    """Writes `count` WAV files per word, each word in its own band, and lists them in `path`."""
    rows = ["File,Transcript"]
    for recording_index in range(count):
        for index, word in enumerate(words, 1):
            samples = create_sweep(0.4 + recording_index / 100, 600 * index, 600 * index + 300)
            soundfile.write(path.with_name(f"{word}_{recording_index}.wav"), samples, SAMPLE_RATE)
            rows.append(f"{word}_{recording_index}.wav,{word}")
    path.write_text("\n".join(rows))
    return path


def write_image(path, seed=0):
    """Writes a smooth random image of 128 x 128 pixels, in the format of the path's extension."""
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((128, 128), Image.Resampling.BICUBIC).save(path)
    return path
