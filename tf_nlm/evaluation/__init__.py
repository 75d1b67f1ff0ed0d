"""Wrappers that lower the perplexity of trained language models without modifying them."""

from tf_nlm.evaluation.dynamic import DynamicEvaluation
from tf_nlm.evaluation.interpolation import Interpolation
from tf_nlm.evaluation.neural_cache import NeuralCache

__all__ = ["DynamicEvaluation", "Interpolation", "NeuralCache"]
