"""The tokenizer of networks that take character inputs."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from tf_nlm.common.types import Ids
from tf_nlm.text.normalization import Normalizer, normalize_nfc
from tf_nlm.text.pretokenizers import CLITICS, apply_rules
from tf_nlm.text.tokenizer import iterate_training_texts
from tf_nlm.text.word_tokenizer import EOS_TOKEN, UNK_TOKEN, WordTokenizer, select_frequent_words

# After the 256 bytes, as in ELMo's published weights.
SENTENCE_START, SENTENCE_END, WORD_START, WORD_END, CHARACTER_PAD_ID = range(256, 261)
CHARACTER_VOCABULARY_SIZE = CHARACTER_PAD_ID + 1
MAX_SPELLING_LENGTH = 4096

_CHUNK = re.compile(f"[^{CLITICS.space}]+")


class SpellingTokenizer(WordTokenizer):
    """Encodes each word for an encoder as its id and its UTF-8 bytes, so that no word is unknown.

    A whitespace-delimited chunk is one token if it is in the vocabulary, and is otherwise split by
    the `"clitics"` rules. Pre-tokenized text thus keeps its tokens.

    Args:
        vocabulary: The tokens in order of id, including `<eos>` and `<unk>`.
        max_characters: The number of character ids per word, including the start and end markers.
            A longer word is truncated.
        nfc: As in `WordTokenizer`, except that the default is not to normalize if the vocabulary
            has no words, as for an imported ELMo.

    Raises:
        ValueError: If `max_characters` is outside [3, 4096], or `vocabulary` is invalid.

    >>> tokenizer = SpellingTokenizer(["<eos>", "<unk>", "Dr."], max_characters=6)
    >>> tokenizer.split("Dr. Li's cat.")
    ['Dr.', 'Li', "'s", 'cat', '.']
    >>> tokenizer.encode_for_encoder("Li").tolist()
    [[1, 258, 76, 105, 259, 260, 260]]
    """

    kind = "spelling"

    def __init__(
        self,
        vocabulary: Sequence[str] = (EOS_TOKEN, UNK_TOKEN),
        max_characters: int = 50,
        nfc: bool | None = None,
    ) -> None:
        if not 3 <= max_characters <= MAX_SPELLING_LENGTH:
            raise ValueError(
                f"max_characters must be at least 3 and at most {MAX_SPELLING_LENGTH}, "
                f"not {max_characters}"
            )
        super().__init__(vocabulary, "clitics", nfc)
        self.max_characters = max_characters

    def _create_normalizer(self) -> Normalizer | None:
        if self.nfc is None and self.vocabulary == (EOS_TOKEN, UNK_TOKEN):
            return None
        if self.nfc is None and all(normalize_nfc(word) == word for word in self.vocabulary):
            return Normalizer()  # A lone combining mark in the vocabulary must not change bytes.
        return super()._create_normalizer()

    @classmethod
    def train(
        cls,
        lines: Iterable[str],
        vocabulary_size: int = 10_000,
        conventions: str = "natural",
        min_count: int = 1,
        max_characters: int = 20,
        *,
        nfc: bool = True,
    ) -> Self:
        """Builds a vocabulary of the most frequent words.

        Args:
            lines: The training text.
            vocabulary_size: The maximum number of tokens, including `<eos>` and `<unk>`.
            conventions: `"spaces"` if `lines` are pre-tokenized. Any other value means `"clitics"`.
            min_count: The minimum number of occurrences of a word.
            max_characters: The number of character ids per word.
            nfc: Whether text is normalized to NFC.

        Returns:
            The trained tokenizer.

        Raises:
            ValueError: If `vocabulary_size` is less than 3, or no word reaches `min_count`.
        """
        conventions = conventions if conventions == "spaces" else "clitics"
        vocabulary = select_frequent_words(
            iterate_training_texts(lines, nfc), vocabulary_size, conventions, min_count
        )
        return cls(vocabulary, max_characters, nfc=nfc)

    def _split_normalized(self, text: str) -> list[str]:
        return [
            word
            for chunk in _CHUNK.findall(text)
            for word in (
                [chunk] if chunk in self._ids else apply_rules(CLITICS.split, chunk).split()
            )
        ]

    def encode_for_encoder(self, text: str) -> Ids:
        return self.encode_characters(self.split(text))

    def encode_characters(self, words: Sequence[str]) -> Ids:
        """Returns each word's id and character ids, of shape `[len(words), 1 + max_characters]`."""
        rows = np.empty((len(words), 1 + self.max_characters), np.int32)
        for row, word in zip(rows, map(self.normalize_text, words), strict=True):
            row[0] = self._ids.get(word, self.unk_id)
            row[1:] = _create_character_ids(word.encode(), self.max_characters)
        return rows

    def get_special_token_ids(self) -> tuple[Ids, Ids]:
        start, end = (
            np.array(
                [[self.eos_id, *_create_character_ids((marker,), self.max_characters)]], np.int32
            )
            for marker in (SENTENCE_START, SENTENCE_END)
        )
        return start, end

    def get_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "max_characters": self.max_characters,
            "nfc": self.nfc,
            "vocabulary": list(self.vocabulary),
        }


@functools.lru_cache(maxsize=2**16)
def _create_character_ids(characters: Sequence[int], length: int) -> Ids:
    ids = [WORD_START, *characters[: length - 2], WORD_END]
    return np.array(ids + [CHARACTER_PAD_ID] * (length - len(ids)), np.int32)
