"""The base class of tokenizers that use the `tokenizers` library."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers

from tf_nlm.text.chunking import split_long_line
from tf_nlm.text.normalization import Normalizer
from tf_nlm.text.tokenizer import Tokenizer, WordSpan


class SubwordTokenizer(Tokenizer):
    """A tokenizer with a `tokenizers` backend.

    `special_tokens` and `added_tokens` are matched anywhere in a text, the latter after the
    backend's normalizer.
    """

    def __init__(
        self,
        vocabulary: Sequence[str],
        special_tokens: Iterable[str],
        nfc: bool | None,
        added_tokens: Iterable[str] = (),
    ) -> None:
        super().__init__(vocabulary)
        self.special_tokens = sorted(set(special_tokens), key=self.convert_token_to_id)
        self.added_tokens = sorted(set(added_tokens), key=self.convert_token_to_id)
        self.backend = self.create_backend()
        self._register_tokens()
        self.nfc = nfc
        if nfc:
            self.normalizer = Normalizer()
        elif nfc is None and self._has_trained_layout():
            self.normalizer = Normalizer(set("".join(self.get_surface_forms())))

    def create_backend(self) -> Any:
        """Returns a new `tokenizers.Tokenizer` for the vocabulary."""
        raise NotImplementedError

    def _has_trained_layout(self) -> bool:
        """Whether the tokens are in the order that `train` gives them.

        In a config without `nfc`, only this distinguishes trained from imported tokenizers.
        """
        raise NotImplementedError

    def _register_tokens(self) -> None:
        special = set(self.special_tokens)
        # The backend numbers the tokens that its model lacks in the order of registration.
        tokens = sorted({*special, *self.added_tokens}, key=self.convert_token_to_id)
        self.backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token, special=token in special, normalized=token not in special
                )
                for token in tokens
            ]
        )
        for token in tokens:
            expected, actual = self.backend.token_to_id(token), self.convert_token_to_id(token)
            if expected != actual:
                raise ValueError(f"the added token {token!r} must have id {expected}, not {actual}")

    def split_pretokens(self, line: str) -> Iterator[list[str]]:
        if self._has_whitespace_token:
            return ([chunk] for chunk in split_long_line(line))
        return super().split_pretokens(line)

    @functools.cached_property
    def _has_whitespace_token(self) -> bool:
        return any(re.search(r"\s", token) for token in (*self.special_tokens, *self.added_tokens))

    def encode_without_special_tokens(self, text: str) -> list[int]:
        return list(self._run_backend(self.normalize_text(text)).ids)

    def words(self, text: str) -> list[WordSpan]:
        return self._locate_words(text, self._find_words)

    def _find_words(self, text: str) -> list[WordSpan]:
        encoding = self._run_backend(text)
        words: dict[int, WordSpan] = {}
        token_spans = zip(encoding.word_ids, encoding.offsets, strict=True)
        for index, (word_id, span) in enumerate(token_spans):
            words[word_id] = words.get(word_id, WordSpan(index, *span))._replace(end=span[1])
        # A byte-level word includes the preceding space, or may be only whitespace.
        return [
            word._replace(start=word.start + (text[word.start] == " "))
            for word in words.values()
            if not text[word.start : word.end].isspace()
        ]

    def _run_backend(self, text: str) -> Any:
        text.encode()  # Reports a lone surrogate, for which the library says "not a string".
        return self.backend.encode(text, add_special_tokens=False)


def train_vocabulary(backend: Any, trainer: Any, texts: list[str]) -> list[str]:
    """Trains the library's tokenizer, and returns its vocabulary in order of id."""
    backend.train_from_iterator(texts, trainer)
    ids = backend.get_vocab()
    return sorted(ids, key=ids.get)
