"""The base class of tokenizers."""

import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, SupportsIndex

import numpy as np

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import validate_text, validate_text_list
from tf_nlm.data.lines import Lines
from tf_nlm.data.stream import SpooledIds
from tf_nlm.text.chunking import BEFORE_SPACE, EncodingCache, split_long_line
from tf_nlm.text.normalization import Normalizer, align_characters, normalize_nfc

EMPTY_TEXT_MESSAGE = "the text is empty: no line contains a word"


class WordSpan(NamedTuple):
    """The index of a word's first token, and the word's character offsets in the text."""

    token: int
    start: int
    end: int


class Tokenizer:
    """Maps text to ids and back.

    Args:
        vocabulary: The tokens in order of id.

    Raises:
        ValueError: If `vocabulary` has a duplicate token.
    """

    kind: ClassVar[str]
    """The tokenizer's type name in a stored model."""
    eos_id: int
    """Ends a text, and precedes the first token that a language model predicts."""
    unk_id: int | None = None
    normalizer: Normalizer | None = None
    """Applied to a text before it is split."""

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.vocabulary = tuple(vocabulary)
        self._ids = {token: index for index, token in enumerate(self.vocabulary)}
        if len(self._ids) < len(self.vocabulary):
            raise ValueError(f"the vocabulary repeats {Counter(vocabulary).most_common(1)[0][0]!r}")

    @property
    def vocabulary_size(self) -> int:
        """The number of ids."""
        return len(self.vocabulary)

    @property
    def line_end_id(self) -> int:
        """The id that follows each line of a token stream."""
        return self.eos_id

    @property
    def prompt_start_id(self) -> int | None:
        """The id that a language model prepends to a prompt, or `None` if there is none."""
        return self.eos_id if self.line_end_id == self.eos_id else None

    def normalize_text(self, text: str) -> str:
        """Returns `text` in the Unicode form in which it is split into tokens."""
        return text if self.normalizer is None else self.normalizer(text)

    def _locate_words(
        self, text: str, find_words: Callable[[str], list[WordSpan]]
    ) -> list[WordSpan]:
        """Calls `find_words` on the normalized text, and returns offsets into `text`."""
        normalized = self.normalize_text(text)
        words = find_words(normalized)
        if normalized == text:
            return words
        starts, ends = align_characters(text, normalized)
        return [WordSpan(word.token, starts[word.start], ends[word.end - 1]) for word in words]

    def encode_without_special_tokens(self, text: str) -> list[int]:
        """Returns the ids of `text`, without adding special tokens."""
        raise NotImplementedError

    def words(self, text: str) -> list[WordSpan]:
        """Returns the words that a tagger labels, with offsets into the unnormalized `text`.

        Raises:
            ValueError: If the pre-tokenization rules rewrite the text, so that offsets are lost.
        """
        raise NotImplementedError

    def join(self, tokens: list[str]) -> str:
        """Returns the detokenized text of `tokens`."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments, and the `kind`."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        """Converts a text to ids.

        Args:
            text: A single string.

        Returns:
            The ids, with any special tokens that the model expects.

        Raises:
            TypeError: If `text` is not a string.
        """
        return self.encode_without_special_tokens(validate_text(text))

    def encode_for_encoder(self, text: str) -> Ids:
        """Returns an encoder's input array for `text`, without special tokens."""
        return np.array(self.encode_without_special_tokens(text), np.int32)

    def get_special_token_ids(self) -> tuple[Ids, Ids]:
        """Returns the ids that precede and follow each text in an encoder's input."""
        return np.array([self.eos_id], np.int32), np.array([self.eos_id], np.int32)

    def get_separator_ids(self) -> Ids:
        """Returns the ids between the texts of a pair in an encoder's input. They may be empty."""
        suffix_ids = self.get_special_token_ids()[1]
        return suffix_ids if len(suffix_ids) else np.array([self.eos_id], np.int32)

    def encode_stream(self, lines: Iterable[str]) -> Ids:
        """Converts lines of text to a token stream.

        Args:
            lines: A list of strings, or the result of `tf_nlm.data.read_lines`.

        Returns:
            The ids, with `line_end_id` after each line that is not blank.

        Raises:
            TypeError: If `lines` is a single string or a path.
            ValueError: If `lines` has no tokens.
        """
        return self.spool(lines)[:]

    def spool(self, lines: Iterable[str]) -> SpooledIds:
        """Like `encode_stream`, but stores the ids in a temporary file."""
        cache = EncodingCache(
            lambda text: array.array("i", self.encode_without_special_tokens(text)).tobytes()
        )
        line_end = array.array("i", [self.line_end_id]).tobytes()

        def iterate_chunks() -> Iterator[bytes]:
            for line in iterate_counted_lines(lines):
                if not line or line.isspace():
                    yield line_end
                    continue
                has_ids = False  # A line whose characters are all dropped is skipped too.
                for pretokens in self.split_pretokens(self.normalize_text(line)):
                    yield (ids := cache.encode_all(pretokens))
                    has_ids = has_ids or bool(ids)
                if has_ids:
                    yield line_end

        stream = SpooledIds(iterate_chunks())
        if not len(stream):
            raise ValueError(EMPTY_TEXT_MESSAGE)
        return stream

    def split_pretokens(self, line: str) -> Iterator[list[str]]:
        """Yields bounded lists of substrings that have the same ids alone as within `line`."""
        return map(BEFORE_SPACE.split, split_long_line(line))

    def tokenize(self, text: str) -> list[str]:
        """Returns the tokens of `encode(text)` as strings."""
        return self.convert_ids_to_tokens(self.encode(text))

    def convert_ids_to_tokens(self, ids: Iterable[SupportsIndex]) -> list[str]:
        """Returns the token of each of `ids`.

        Raises:
            ValueError: If an id is outside the vocabulary.
        """
        indices = list(map(int, ids))
        for index in indices:
            if not 0 <= index < self.vocabulary_size:
                raise ValueError(
                    f"id {index} is outside the vocabulary [0, {self.vocabulary_size})"
                )
        return [self.vocabulary[index] for index in indices]

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """Converts `ids` to detokenized text.

        Raises:
            ValueError: If an id is outside the vocabulary.
        """
        return self.join(self.convert_ids_to_tokens(ids))

    def decode_stream(self, ids: Iterable[SupportsIndex]) -> Iterator[str]:
        """Yields `decode(ids)` in chunks, each as soon as no later id can change it."""
        yield self.decode(ids)  # A later token, such as a closing quote, may change spacing.

    def get_surface_forms(self) -> Sequence[str]:
        """Returns each token of the vocabulary as it appears in text."""
        return self.vocabulary

    def convert_token_to_id(self, token: str) -> int:
        """Returns the id of `token`, without normalization or a fallback to `unk_id`.

        Raises:
            ValueError: If `token` is not in the vocabulary.
        """
        if token not in self._ids:
            raise ValueError(f"the vocabulary must contain the token {token}")
        return self._ids[token]


def iterate_counted_lines(lines: Iterable[str]) -> Iterator[str]:
    """Skips blank lines, except in a dataset whose published results count them."""
    counts_blank_lines = isinstance(lines, Lines) and lines.counts_blank_lines
    return (
        line
        for line in validate_text_list(lines)
        if validate_text(line).strip() or counts_blank_lines
    )


def check_vocabulary_size(vocabulary_size: int, min_size: int) -> None:
    if vocabulary_size < min_size:
        raise ValueError(f"vocabulary_size must be at least {min_size}, not {vocabulary_size}")


def iterate_training_texts(lines: Iterable[str], nfc: bool) -> Iterator[str]:
    """Yields each of `lines` as a validated text, normalized to NFC if `nfc` is set."""
    texts = map(validate_text, validate_text_list(lines))
    return map(normalize_nfc, texts) if nfc else texts
