"""Network architectures.

A task in `tf_nlm.tasks` trains and runs a network. `Perceptron` and `MLP` need no task.
"""

import keras  # noqa: F401  (first: see tf_nlm._register_with_keras)

from tf_nlm.models.audio_rnn import AudioRNN
from tf_nlm.models.awd_lstm import AWDLSTM
from tf_nlm.models.bag_of_words import BagOfWords
from tf_nlm.models.bert import BERT
from tf_nlm.models.birnn import BiRNN
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.models.elmo import ELMo
from tf_nlm.models.encoder_decoder import DecoderNetwork, EncoderDecoder
from tf_nlm.models.fnn import FNN
from tf_nlm.models.gpt import GPT
from tf_nlm.models.mlp import MLP
from tf_nlm.models.network import FeatureNetwork, Network
from tf_nlm.models.ngram import NGram
from tf_nlm.models.perceptron import Perceptron
from tf_nlm.models.recurrent_decoder import RecurrentDecoder
from tf_nlm.models.resnet import ResNet
from tf_nlm.models.rhn import RHN
from tf_nlm.models.rnn import RNN
from tf_nlm.models.topic_rnn import TopicRNN
from tf_nlm.models.transformer import Transformer
from tf_nlm.models.transformer_seq2seq import TransformerDecoder, TransformerEncoder

__all__ = [
    "AWDLSTM",
    "BERT",
    "FNN",
    "GPT",
    "MLP",
    "RHN",
    "RNN",
    "AudioRNN",
    "BagOfWords",
    "BiRNN",
    "CausalNetwork",
    "DecoderNetwork",
    "ELMo",
    "EncoderDecoder",
    "FeatureNetwork",
    "NGram",
    "Network",
    "Perceptron",
    "RecurrentDecoder",
    "ResNet",
    "TopicRNN",
    "Transformer",
    "TransformerDecoder",
    "TransformerEncoder",
]
