"""The tokenizers as TensorFlow ops, for exports. Each matches its Python implementation."""

from typing import Any

from tf_nlm.serving.tokenizers.base import GraphTokenizer
from tf_nlm.serving.tokenizers.byte_pairs import BytePairGraph
from tf_nlm.serving.tokenizers.normalization import normalize_nfc
from tf_nlm.serving.tokenizers.word_pieces import WordPieceGraph
from tf_nlm.serving.tokenizers.words import SpellingGraph, WordGraph
from tf_nlm.text.tokenizer import Tokenizer

__all__ = ["GraphTokenizer", "create_graph_tokenizer", "normalize_nfc"]

_GRAPH_TOKENIZER_CLASSES: dict[str, Any] = {
    "word": WordGraph,
    "spelling": SpellingGraph,
    "bpe": BytePairGraph,
    "wordpiece": WordPieceGraph,
}


def create_graph_tokenizer(tokenizer: Tokenizer) -> GraphTokenizer:
    """Returns the graph implementation of `tokenizer`."""
    graph_tokenizer: GraphTokenizer = _GRAPH_TOKENIZER_CLASSES[tokenizer.kind](tokenizer)
    return graph_tokenizer
