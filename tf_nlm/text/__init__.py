"""Tokenizers."""

from tf_nlm.text.byte_pair_tokenizer import BytePairTokenizer
from tf_nlm.text.spelling_tokenizer import SpellingTokenizer
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.text.word_piece_tokenizer import WordPieceTokenizer
from tf_nlm.text.word_tokenizer import WordTokenizer

__all__ = [
    "BytePairTokenizer",
    "SpellingTokenizer",
    "Tokenizer",
    "WordPieceTokenizer",
    "WordTokenizer",
]
