"""GPT-2's tokenizer."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np
import tokenizers

from tf_nlm.common.types import Ids
from tf_nlm.text.chunking import sample_lines
from tf_nlm.text.subword_tokenizer import SubwordTokenizer, train_vocabulary
from tf_nlm.text.tokenizer import check_vocabulary_size, iterate_training_texts

END_OF_TEXT = "<|endoftext|>"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_ALPHABET = [chr(b if b in _PRINTABLE else 256 + _UNPRINTABLE.index(b)) for b in range(256)]
"""The character for each byte. Unprintable bytes are remapped, so a space is `Ġ`."""
_CHARACTER_TO_BYTE = {ord(character): byte for byte, character in enumerate(BYTE_ALPHABET)}


class BytePairTokenizer(SubwordTokenizer):
    """Byte-level byte-pair encoding (Sennrich et al. 2016), which has no unknown tokens.

    Args:
        vocabulary: The tokens in order of id, including every byte.
        merges: Pairs of tokens, such as `"Ġ t"`, in order of priority.
        end: The end-of-text token.
        special_tokens: Additional tokens that are never split.
        ends_lines: Whether `end` follows each line of a token stream. Otherwise it separates
            documents, as for GPT-2, and a line ends in a newline.
        nfc: Whether text is normalized to NFC. By default it is if the vocabulary is from `train`.
        prefix_tokens: The tokens that `encode` and an encoder add before each text.
        suffix_tokens: The tokens that they add after each text.
        separator_tokens: The tokens between the texts of a pair; by default `end`.

    Raises:
        ValueError: If `vocabulary` has duplicates, or lacks a byte, a merge or a special token.

    >>> tokenizer = BytePairTokenizer.train(["low lower lowest"], vocabulary_size=260)
    >>> tokenizer.tokenize("a lowe")
    ['a', 'Ġlow', 'e']
    """

    kind = "bpe"

    def __init__(
        self,
        vocabulary: Sequence[str],
        merges: Sequence[str],
        end: str = END_OF_TEXT,
        special_tokens: Sequence[str] = (),
        ends_lines: bool = True,
        nfc: bool | None = None,
        prefix_tokens: Sequence[str] = (),
        suffix_tokens: Sequence[str] = (),
        separator_tokens: Sequence[str] | None = None,
    ) -> None:
        self.merges = list(merges)
        self.ends_lines = ends_lines
        super().__init__(vocabulary, [end, *special_tokens], nfc)
        self.eos_id = self.convert_token_to_id(end)
        self._prefix_ids = list(map(self.convert_token_to_id, prefix_tokens))
        self._suffix_ids = list(map(self.convert_token_to_id, suffix_tokens))
        separator_tokens = [end] if separator_tokens is None else separator_tokens
        self._separator_ids = list(map(self.convert_token_to_id, separator_tokens))
        self.byte_ids = list(map(self.convert_token_to_id, BYTE_ALPHABET))

    @classmethod
    def train(
        cls, lines: Iterable[str], vocabulary_size: int = 10_000, *, nfc: bool = True
    ) -> Self:
        """Merges the most frequent pair of tokens until there are `vocabulary_size` tokens.

        Args:
            lines: The training text.
            vocabulary_size: The maximum number of tokens.
            nfc: Whether text is normalized to NFC.

        Returns:
            The trained tokenizer.

        Raises:
            ValueError: If `vocabulary_size` is less than 257.
        """
        check_vocabulary_size(vocabulary_size, len(BYTE_ALPHABET) + 1)
        backend = _create_byte_level_backend(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocabulary_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=BYTE_ALPHABET,
            show_progress=False,
        )
        vocabulary = train_vocabulary(
            backend, trainer, sample_lines(iterate_training_texts(lines, nfc))
        )
        merges = json.loads(backend.to_str())["model"]["merges"]
        return cls(vocabulary, list(map(" ".join, merges)), nfc=nfc)

    def create_backend(self) -> Any:
        pairs = [merge.partition(" ")[::2] for merge in self.merges]
        for first, second in pairs:
            if not (first in self._ids and second in self._ids and first + second in self._ids):
                raise ValueError(
                    f"the merge of {first!r} and {second!r} has a token outside the vocabulary"
                )
        return _create_byte_level_backend(tokenizers.models.BPE(self._ids, pairs))

    def _has_trained_layout(self) -> bool:
        alphabet = (END_OF_TEXT, *sorted(BYTE_ALPHABET))
        return self.ends_lines and self.vocabulary[: len(alphabet)] == alphabet

    @property
    def line_end_id(self) -> int:
        return self.eos_id if self.ends_lines else self.byte_ids[ord("\n")]

    @property
    def prompt_start_id(self) -> int | None:
        return self._prefix_ids[0] if self._prefix_ids else super().prompt_start_id

    def encode(self, text: str) -> list[int]:
        return [*self._prefix_ids, *super().encode(text), *self._suffix_ids]

    def get_special_token_ids(self) -> tuple[Ids, Ids]:
        return np.array(self._prefix_ids, np.int32), np.array(self._suffix_ids, np.int32)

    def get_separator_ids(self) -> Ids:
        return np.array(self._separator_ids, np.int32)

    def convert_token_to_bytes(self, token: str) -> bytes:
        """Returns the bytes of `token`, which may be an incomplete UTF-8 sequence."""
        if token in self.special_tokens:
            return token.encode()
        return token.translate(_CHARACTER_TO_BYTE).encode("latin-1", "replace")

    def join(self, tokens: list[str]) -> str:
        return b"".join(map(self.convert_token_to_bytes, tokens)).decode(errors="replace")

    def get_surface_forms(self) -> Sequence[str]:
        return [self.join([token]).strip() for token in self.vocabulary]

    def decode_stream(self, ids: Iterable[SupportsIndex]) -> Iterator[str]:
        chunks = (
            self.convert_token_to_bytes(*self.convert_ids_to_tokens([index])) for index in ids
        )
        return codecs.iterdecode(chunks, "utf-8", "replace")

    def get_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "end": self.vocabulary[self.eos_id],
            "special_tokens": self.special_tokens,
            "ends_lines": self.ends_lines,
            "nfc": self.nfc,
            "prefix_tokens": self.convert_ids_to_tokens(self._prefix_ids),
            "suffix_tokens": self.convert_ids_to_tokens(self._suffix_ids),
            "separator_tokens": self.convert_ids_to_tokens(self._separator_ids),
            "vocabulary": list(self.vocabulary),
            "merges": self.merges,
        }


def _create_byte_level_backend(model: Any) -> Any:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend
