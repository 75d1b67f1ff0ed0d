"""Decodes one WAV, JPEG or PNG file in a graph, as `tf_nlm.data.media` does in Python.

A failing op fails the whole batch, so each header is validated first. TensorFlow's built-in WAV op
has no such validation, and reads only 16-bit samples.
"""

from tf_nlm.serving.media.images import read_image
from tf_nlm.serving.media.wav import read_wav

__all__ = ["read_image", "read_wav"]
