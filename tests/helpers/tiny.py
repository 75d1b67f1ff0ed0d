"""A tiny model of each task, without dropout, and a dataset for it.

The batches have uneven numbers of labels in their rows, and the last has one row.
"""

import numpy as np

import tf_nlm
from tests.helpers.support import (
    create_classification_examples,
    create_tagging_examples,
    create_translation_pairs,
)
from tf_nlm import models, tasks, text
from tf_nlm.data import Sound

TRANSFORMER_OPTIONS = {
    "width": 8,
    "num_layers": 1,
    "num_heads": 2,
    "dropout": 0.0,
    "attention_dropout": 0.0,
}
SENTENCES, TAGS = zip(*create_tagging_examples(7), strict=True)
LINES = [" ".join(words) for words in SENTENCES]
TONES = ["lo", "hi", "lo hi", "hi", "lo", "hi lo", "hi"]


def create_tone(words):
    times = np.arange(4000) / 16_000
    frequencies = [{"lo": 300, "hi": 1200}[word] for word in words.split()]
    return Sound(np.concatenate([np.sin(2 * np.pi * x * times) / 2 for x in frequencies]), 16_000)


def language_model():
    dropout_names = ["dropout", "layer_dropout", "embedding_dropout", "weight_dropout"]
    network = models.AWDLSTM("lstm", 8, 1, 8, **dict.fromkeys(dropout_names, 0.0))
    model = tasks.LanguageModel(network, text.WordTokenizer.train(LINES))
    return model, model.dataset(LINES, 3, 4)


def gpt():
    network = models.GPT(max_length=64, **TRANSFORMER_OPTIONS)
    model = tasks.LanguageModel(network, text.BytePairTokenizer.train(LINES, 280))
    return model, model.dataset(LINES, 1, 32)


def ngram():
    model = tasks.LanguageModel(models.NGram(3), text.WordTokenizer.train(LINES))
    model.adapt(LINES)
    return model, None


def masked():
    network = models.BERT(max_length=64, **TRANSFORMER_OPTIONS)
    model = tasks.MaskedLanguageModel(network, text.WordPieceTokenizer.train(LINES, 100), True)
    return model, model.dataset(LINES, 3, 12)


def bidirectional():
    network = models.ELMo(8, 8, 1, 4, [4, 4], num_highways=1, dropout=0.0)
    model = tasks.BidirectionalLanguageModel(network, text.SpellingTokenizer.train(LINES))
    return model, model.dataset(LINES, 3, 8)


def embedder():
    return tasks.Embedder(models.BagOfWords(8), text.WordTokenizer.train(LINES)), None


def classifier():
    texts, labels = zip(*create_classification_examples(8)[:7], strict=True)
    tokenizer = text.WordTokenizer.train(texts)
    model = tasks.Classifier(
        models.BERT(max_length=64, **TRANSFORMER_OPTIONS), ["bad", "good"], tokenizer, dropout=0.0
    )
    return model, model.dataset(texts, labels, 3)


def tagger():
    network = models.BiRNN("lstm", 4, 1, 4)
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    model = tasks.Tagger(network, labels, text.WordTokenizer.train(LINES), dropout=0.0)
    return model, model.dataset(SENTENCES, TAGS, 3)


def translator():
    sources, targets = zip(*create_translation_pairs(7), strict=True)
    components = models.BiRNN("lstm", 4, 1, 8), models.TransformerDecoder(**TRANSFORMER_OPTIONS)
    network = models.EncoderDecoder(*components, shared_embedding=True)
    model = tasks.Seq2Seq(network, text.WordTokenizer.train(sources + targets), max_length=20)
    return model, model.dataset(sources, targets, 3)


def listener():
    components = models.AudioRNN("gru", 4, 1, num_bands=8), models.RecurrentDecoder("lstm", 8, 1, 8)
    tokenizer = text.WordTokenizer.train(TONES)
    model = tasks.Seq2Seq(models.EncoderDecoder(*components), tokenizer, max_length=8)
    return model, model.dataset(map(create_tone, TONES), TONES, 3)


def recognizer():
    tokenizer = text.WordTokenizer.train(TONES, conventions="characters")
    model = tasks.SpeechRecognizer(models.AudioRNN("lstm", 4, 1, num_bands=8), tokenizer)
    return model, model.dataset(map(create_tone, TONES), TONES, 3)


def detector():
    model = tasks.TriggerWordDetector(models.AudioRNN("lstm", 4, 1, False, num_bands=8), "hi")
    return model, model.dataset(map(create_tone, TONES * 4), TONES * 4, 3)


def captioner():
    components = (
        models.ResNet([1], width=4, image_size=32),
        models.RecurrentDecoder("lstm", 8, 1, 8),
    )
    return tasks.Seq2Seq(
        models.EncoderDecoder(*components), text.WordTokenizer.train(LINES), max_length=8
    )


def vectors():
    words = sorted({word for words in SENTENCES for word in words})
    table = np.random.default_rng(0).normal(size=(len(words), 4))
    return tf_nlm.vectors.WordVectors(words, table), None


TRAINABLE = [
    *(language_model, gpt, masked, bidirectional, classifier),
    *(tagger, translator, listener, recognizer, detector),
]
FACTORIES = {factory.__name__: factory for factory in (*TRAINABLE, ngram, embedder, vectors)}
