"""Tasks: Keras models that combine a network with its tokenizer, head and loss."""

import keras  # noqa: F401  (first: see tf_nlm._register_with_keras)

from tf_nlm.metrics.monitor import Monitor
from tf_nlm.metrics.perplexity import Evaluation
from tf_nlm.tasks.bidirectional_language_model import BidirectionalLanguageModel
from tf_nlm.tasks.classifier import Classifier
from tf_nlm.tasks.embedder import Embedder
from tf_nlm.tasks.labeling_task import LabelingTask
from tf_nlm.tasks.language_model import LanguageModel
from tf_nlm.tasks.masked_language_model import MaskedLanguageModel
from tf_nlm.tasks.network_task import NetworkTask
from tf_nlm.tasks.seq2seq import Seq2Seq
from tf_nlm.tasks.speech_recognizer import SpeechRecognizer
from tf_nlm.tasks.tagger import Tagger
from tf_nlm.tasks.text_task import TextTask
from tf_nlm.tasks.trigger_word_detector import TriggerWordDetector
from tf_nlm.tasks.with_vocabulary_head import WithVocabularyHead

__all__ = [
    "BidirectionalLanguageModel",
    "Classifier",
    "Embedder",
    "Evaluation",
    "LabelingTask",
    "LanguageModel",
    "MaskedLanguageModel",
    "Monitor",
    "NetworkTask",
    "Seq2Seq",
    "SpeechRecognizer",
    "Tagger",
    "TextTask",
    "TriggerWordDetector",
    "WithVocabularyHead",
]
