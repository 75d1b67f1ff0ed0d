"""A corpus that is read once, and then replayed as ids from a temporary file."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import validate_text, validate_text_list
from tf_nlm.data.lines import read_lines
from tf_nlm.data.stream import ID_BYTES, SpooledIds, count_ids, iterate_blocks
from tf_nlm.text.chunking import EncodingCache
from tf_nlm.text.normalization import normalize_nfc
from tf_nlm.text.pretokenizers import PreTokenizer, get_pretokenizer

CorpusInput = str | os.PathLike[str] | Iterable[str] | Iterable[list[str]]
LineNumbers = NDArray[np.int64]

LINE_END = bytes(ID_BYTES)  # Id 0.


class _RawVocabulary(dict[str, bytes]):
    """Assigns each word a raw id at its first occurrence."""

    def __missing__(self, word: str) -> bytes:
        self[word] = raw_id = (len(self) + 1).to_bytes(ID_BYTES, "little")
        return raw_id


class EncodedCorpus:
    """A corpus as ids, with its vocabulary `words`, most frequent first, and their `counts`."""

    def __init__(
        self, source: CorpusInput, conventions: str, min_count: int, vocabulary_size: int
    ) -> None:
        raw_vocabulary = _RawVocabulary()
        self._raw_ids = SpooledIds(
            _encode_lines(source, get_pretokenizer(conventions), raw_vocabulary)
        )
        raw_words = list(raw_vocabulary)
        raw_counts = count_ids(self._raw_ids, len(raw_vocabulary) + 1)
        order = np.argsort(-raw_counts[1:], kind="stable")[:vocabulary_size] + 1
        order = order[raw_counts[order] >= min_count]
        if len(order) < 2:
            raise ValueError(
                f"fewer than two words occur at least `min_count`={min_count} times in the corpus; "
                "use more text or a lower min_count"
            )
        self.words = [raw_words[raw_id - 1] for raw_id in order.tolist()]
        self.counts = raw_counts[order]
        self._ids_by_raw_id = np.full(len(raw_counts), -1, np.int32)
        self._ids_by_raw_id[order] = np.arange(len(order))

    def iterate_chunks(self) -> Iterator[tuple[Ids, LineNumbers]]:
        """Yields chunks of in-vocabulary word ids in corpus order, with their line numbers."""
        line_number = 0
        for raw_ids in iterate_blocks(self._raw_ids):
            ids = self._ids_by_raw_id[raw_ids]
            line_numbers = line_number + np.cumsum(raw_ids == 0)
            line_number = line_numbers[-1]
            kept_indices = np.flatnonzero(ids >= 0)
            yield ids[kept_indices], line_numbers[kept_indices]

    def compute_digest(self) -> str:
        """Returns a checksum of the vocabulary and the text."""
        digest = hashlib.sha256(json.dumps(self.words).encode())
        digest.update(self._ids_by_raw_id.tobytes())
        for raw_ids in iterate_blocks(self._raw_ids):
            digest.update(raw_ids.tobytes())
        return digest.hexdigest()


def read_corpus(
    source: CorpusInput | EncodedCorpus, conventions: str, min_count: int, vocabulary_size: int
) -> EncodedCorpus:
    """Encodes `source`, unless it is already an `EncodedCorpus`."""
    if isinstance(source, EncodedCorpus):
        return source
    return EncodedCorpus(source, conventions, min_count, vocabulary_size)


def _encode_lines(
    source: CorpusInput, pretokenizer: PreTokenizer, vocabulary: _RawVocabulary
) -> Iterator[bytes]:
    cache = EncodingCache(
        lambda pretoken: b"".join(map(vocabulary.__getitem__, pretokenizer.words(pretoken)))
    )
    lines: Iterable[Any] = read_lines(source) if isinstance(source, str | os.PathLike) else source
    for line in validate_text_list(lines):
        if isinstance(line, list | tuple):
            yield b"".join(
                map(vocabulary.__getitem__, (normalize_nfc(validate_text(x)) for x in line))
            )
        else:
            yield from map(
                cache.encode_all, pretokenizer.split_pretokens(normalize_nfc(validate_text(line)))
            )
        yield LINE_END
