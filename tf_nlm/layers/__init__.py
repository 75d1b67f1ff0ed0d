"""Keras layers for the built-in networks and for custom ones."""

import keras  # noqa: F401  (first: see tf_nlm._register_with_keras)

from tf_nlm.layers.activations import ACTIVATIONS, gaussian, get_activation
from tf_nlm.layers.approximate_softmax import HierarchicalSoftmax, NegativeSampling
from tf_nlm.layers.attention import Attention
from tf_nlm.layers.audio import LogMel, SpecAugment
from tf_nlm.layers.cells import (
    CELLS,
    Cell,
    ElmanCell,
    GRUCell,
    HighwayCell,
    LSTMCell,
    SimplifiedGRUCell,
)
from tf_nlm.layers.character_cnn import CharacterCNN, Highway
from tf_nlm.layers.cross_attention import CrossAttention, SourceAttention
from tf_nlm.layers.dropout import LockedDropout
from tf_nlm.layers.embedding import TokenEmbedding, VocabularyHead
from tf_nlm.layers.linear import Linear
from tf_nlm.layers.norm import LayerNorm
from tf_nlm.layers.recurrent import Recurrent
from tf_nlm.layers.recurrent_stack import RecurrentStack
from tf_nlm.layers.relative_attention import RelativeAttention
from tf_nlm.layers.scalar_mix import ScalarMix
from tf_nlm.layers.transformer import DecoderBlock, TransformerBlock

__all__ = [
    "ACTIVATIONS",
    "CELLS",
    "Attention",
    "Cell",
    "CharacterCNN",
    "CrossAttention",
    "DecoderBlock",
    "ElmanCell",
    "GRUCell",
    "HierarchicalSoftmax",
    "Highway",
    "HighwayCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LockedDropout",
    "LogMel",
    "NegativeSampling",
    "Recurrent",
    "RecurrentStack",
    "RelativeAttention",
    "ScalarMix",
    "SimplifiedGRUCell",
    "SourceAttention",
    "SpecAugment",
    "TokenEmbedding",
    "TransformerBlock",
    "VocabularyHead",
    "gaussian",
    "get_activation",
]
