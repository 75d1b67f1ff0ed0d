"""Greedy search, sampling and beam search over a step function, and CTC decoding."""

from tf_nlm.decoding.config import GenerationConfig

__all__ = ["GenerationConfig"]
