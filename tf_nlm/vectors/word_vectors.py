"""Word vectors, independent of their trainer."""

import functools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_nlm.common.types import Floats
from tf_nlm.common.validation import check_positive, validate_text, validate_text_list
from tf_nlm.data.lines import read_file
from tf_nlm.text.normalization import normalize_nfc
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.vectors.limits import MAX_ANALOGY_WORDS, MAX_SCORES_PER_BATCH

if TYPE_CHECKING:
    from tf_nlm.layers import TokenEmbedding
    from tf_nlm.vectors.evaluation import AnalogyScore, SimilarityScore

Term = str | NDArray[Any]
Terms = Term | Sequence[Term]
FilePath = str | os.PathLike[str]


class UnknownWordError(KeyError, ValueError):
    """A word has no vector."""

    def __str__(self) -> str:
        return str(self.args[0])


class Neighbor(NamedTuple):
    word: str
    similarity: float


class WordVectors:
    """A vector for each of `words`, which files and trainers sort by descending frequency.

    Args:
        words: Distinct strings.
        vectors: Finite numbers of shape `[words, width]`.
        copy: If false, a contiguous float32 array is used without a copy, and becomes read-only.
            Do not change its memory through another array.

    Raises:
        ValueError: If `words` has duplicates, or `vectors` has a wrong shape or is not finite.

    >>> vectors = WordVectors(["cat", "dog", "tax"], [[1, 0], [3, 4], [0, -1]])
    >>> vectors["dog"].tolist(), "cow" in vectors, round(vectors.similarity("cat", "dog"), 2)
    ([3.0, 4.0], False, 0.6)
    >>> [word for word, _ in vectors.most_similar("cat")]
    ['dog', 'tax']
    """

    def __init__(self, words: Iterable[str], vectors: ArrayLike, *, copy: bool = True) -> None:
        self._words = tuple(map(validate_text, validate_text_list(words)))
        self._rows = {word: row for row, word in enumerate(self.words)}
        if len(self._rows) < len(self.words):
            raise ValueError(
                f"`words` must be distinct, but repeat {Counter(self.words).most_common(1)[0][0]!r}"
            )
        self._set_vectors(vectors, copy)

    @property
    def words(self) -> tuple[str, ...]:
        """The word of each row."""
        return self._words

    @property
    def vectors(self) -> Floats:
        """The read-only matrix `[words, width]`. Assign another to change it."""
        return self._vectors

    @vectors.setter
    def vectors(self, vectors: ArrayLike) -> None:
        self._set_vectors(vectors, copy=True)

    def _set_vectors(self, vectors: ArrayLike, copy: bool) -> None:
        array = np.array(vectors, np.float32, order="C", copy=copy or None)
        if array.ndim != 2 or len(array) != len(self.words) or not array.size:
            raise ValueError(
                f"{len(self.words)} words need as many vectors: `vectors` must be a non-empty "
                f"matrix [words, width]. Received: shape={array.shape}"
            )
        if len(invalid_rows := np.flatnonzero(~np.isfinite(array).all(axis=1))):
            raise ValueError(f"the vector of {self.words[invalid_rows[0]]!r} is not finite")
        array.flags.writeable = False  # With `copy=False`, this is the caller's array.
        self._vectors = _create_read_only_view(array)
        self._units: Floats | None = None

    # A copied or unpickled array is writable, so these go through the constructor.
    def __getstate__(self) -> dict[str, Any]:
        return {"words": self.words, "vectors": self.vectors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        WordVectors.__init__(self, state["words"], state["vectors"], copy=False)

    @classmethod
    def load(cls, path: FilePath, limit: int | None = None, encoding: str = "utf-8") -> Self:
        """Reads word2vec's text or binary format, GloVe's text format or fastText's `.vec`.

        Args:
            path: The file, optionally `.gz`, `.bz2` or `.xz`. The format is detected from content.
            limit: The maximum number of words to read.
            encoding: The text encoding of the words.

        Returns:
            The vectors in file order. For a duplicate word, the first vector is kept.

        Raises:
            ValueError: If the file is corrupt or in an unsupported format.
        """
        from tf_nlm.vectors.file_reader import read_vectors

        return cls(*read_vectors(path, limit, encoding), copy=False)

    def save(self, path: FilePath, format: str | None = None, *, overwrite: bool = False) -> None:
        """Writes the vectors losslessly and atomically.

        Args:
            path: The output file. A `.gz`, `.bz2` or `.xz` extension selects compression.
            format: `"text"` (word2vec and fastText), `"binary"` or `"glove"`. The default is
                binary for a `.bin` file, and otherwise text.
            overwrite: Whether to replace an existing file.

        Raises:
            FileExistsError: If `path` is a directory, or exists and `overwrite` is false.
            ValueError: If `format` is unknown or cannot represent a word.
        """
        from tf_nlm.vectors.file_writer import write_vectors

        write_vectors(path, self.words, self.vectors, format, overwrite)

    @property
    def width(self) -> int:
        """The size of each vector."""
        return int(self.vectors.shape[1])

    @property
    def units(self) -> Floats:
        """The L2-normalized vectors, read-only."""
        if self._units is None:
            self._units = _create_read_only_view(l2_normalize(self.vectors))
        return self._units

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and self._find_exact(word) is not None

    def __getitem__(self, words: str | Iterable[str]) -> Floats:
        """Returns a word's vector, or a matrix for a list of words."""
        rows = self.index(words) if isinstance(words, str) else list(map(self.index, words))
        return np.array(self.vectors[rows])

    def __repr__(self) -> str:
        return f"<WordVectors: {len(self):,} words of width {self.width}>"

    def index(self, word: str) -> int:
        """Returns the row index of `word` in `vectors`.

        Raises:
            UnknownWordError: If `word` has no vector.
        """
        if (row := self._find_exact(validate_text(word))) is None:
            row = self.find(word)
            hint = "" if row is None else f"; did you mean {self.words[row]!r}?"
            raise UnknownWordError(f"{word!r} has no vector{hint}")
        return row

    def _find_exact(self, word: str) -> int | None:
        return self._rows[word] if word in self._rows else self._rows.get(normalize_nfc(word))

    def find(self, word: str) -> int | None:
        """Returns the index of `word`, else that of its most frequent case variant, else None."""
        row = self._find_exact(word)
        return self.casefolded_index.get(normalize_nfc(word).casefold()) if row is None else row

    @functools.cached_property
    def casefolded_index(self) -> dict[str, int]:
        """Maps each case-folded word to the index of its most frequent case variant."""
        return {word.casefold(): row for word, row in reversed(self._rows.items())}

    def commonest(self, count: int) -> Self:
        """Returns the vectors of the first `count` words, which are the most frequent."""
        check_positive(count=count)
        return type(self)(self.words[:count], self.vectors[:count])

    # ---- Queries ----

    def similarity(self, first: str, second: str) -> float:
        """Returns the cosine similarity of the words `first` and `second`."""
        return float(l2_normalize(self[first]) @ l2_normalize(self[second]))

    def most_similar(
        self, positive: Terms = (), negative: Terms = (), topn: int = 10
    ) -> list[Neighbor]:
        """Finds the nearest neighbors of the sum of `positive` minus the sum of `negative`.

        Args:
            positive: Words or vectors. A word is L2-normalized, and excluded from the results.
            negative: Words or vectors to subtract.
            topn: The maximum number of results.

        Returns:
            `(word, similarity)` tuples, by descending cosine similarity.

        Raises:
            UnknownWordError: If a word has no vector.
            ValueError: If there is no term, or a vector has a wrong shape or is not finite.
        """
        return self.most_similar_batch([positive], [negative], topn)[0]

    def most_similar_batch(
        self, positives: Iterable[Terms], negatives: Iterable[Terms] | None = None, topn: int = 10
    ) -> list[list[Neighbor]]:
        """Runs `most_similar` on a batch of queries, much faster than one at a time.

        Args:
            positives: The positive terms of each query.
            negatives: The negative terms of each query, if any.
            topn: The maximum number of results per query.

        Returns:
            The neighbors of each query.
        """
        check_positive(topn=topn)
        positives = list(validate_text_list(positives))
        negatives = (
            [()] * len(positives) if negatives is None else list(validate_text_list(negatives))
        )
        if len(negatives) != len(positives):
            raise ValueError(
                f"`negatives` must have the length of `positives`, {len(positives)}. "
                f"Received: length={len(negatives)}"
            )
        queries = list(map(self._build_query, positives, negatives))
        results = []
        batch_size = max(1, MAX_SCORES_PER_BATCH // len(self))
        for start in range(0, len(queries), batch_size):
            directions, excluded_rows = zip(*queries[start : start + batch_size], strict=True)
            batch_scores = l2_normalize(np.stack(directions)) @ self.units.T
            for scores, rows in zip(batch_scores, excluded_rows, strict=True):
                scores[rows] = -np.inf
                top_rows = _select_top_k(scores, min(topn, len(self) - len(rows)))
                results.append([Neighbor(self.words[row], float(scores[row])) for row in top_rows])
        return results

    def analogy(self, a: str, b: str, c: str, topn: int = 1) -> list[Neighbor]:
        """Returns the `topn` nearest neighbors of `b - a + c`, excluding those three words."""
        return self.most_similar([b, c], [a], topn)

    def _build_query(self, positive: Terms, negative: Terms) -> tuple[Floats, list[int]]:
        terms = [(1, x) for x in _to_term_list(positive)] + [
            (-1, x) for x in _to_term_list(negative)
        ]
        if not terms:
            raise ValueError("`positive` or `negative` must contain at least one word or vector")
        direction = np.zeros(self.width, np.float32)
        excluded_rows = set()
        for sign, term in terms:
            if isinstance(term, str):
                excluded_rows.add(row := self.index(term))
                term = self.units[row]
            elif np.shape(term) != (self.width,) or not np.isfinite(term).all():
                raise ValueError(
                    f"a term must be a word or an array of {self.width} finite numbers. "
                    f"Received: shape={np.shape(term)}"
                )
            direction += sign * np.asarray(term)
        return direction, list(excluded_rows)

    # ---- Evaluation and conversion ----

    def evaluate_analogies(
        self, path: FilePath, most_words: int = MAX_ANALOGY_WORDS
    ) -> "AnalogyScore":
        """Measures analogy accuracy, ignoring case.

        Args:
            path: A file with lines of four words, under `: section` lines.
            most_words: Limits questions and answers to this number of most frequent words.

        Returns:
            The overall and per-section accuracy, and the question counts.

        Raises:
            ValueError: If the file is malformed, or no question has all four vectors.
        """
        from tf_nlm.vectors.evaluation import read_analogies, score_analogies

        return score_analogies(self.commonest(most_words), read_analogies(read_file(path)))

    def evaluate_similarity(self, path: FilePath) -> "SimilarityScore":
        """Correlates cosine similarities with human ratings, ignoring case.

        Args:
            path: A file with rows of two words and a rating.

        Returns:
            The Spearman and Pearson correlations, and the pair counts.

        Raises:
            ValueError: If the file is malformed, or fewer than two pairs have both vectors.
        """
        from tf_nlm.vectors.evaluation import read_ratings, score_similarity

        return score_similarity(self, read_ratings(read_file(path)))

    def plot(self, words: Iterable[str]) -> Any:
        """Returns a matplotlib figure of `words` on their first two principal components."""
        from tf_nlm.vectors.plot import plot_words

        words = list(validate_text_list(words))
        return plot_words(words, l2_normalize(self[words]))

    def to_embedding(
        self, tokenizer: Tokenizer, trainable: bool = False, seed: int = 0
    ) -> "TokenEmbedding":
        """Creates a Keras embedding layer, which a model's `set_embedding` also accepts.

        Args:
            tokenizer: Defines the ids. A token with no vector in any letter case gets a random one.
            trainable: Whether the layer is trainable.
            seed: The seed of the random vectors.

        Returns:
            A layer that maps token ids to these vectors.

        Raises:
            ValueError: If no token has a vector.
        """
        from tf_nlm.layers import TokenEmbedding

        rows = list(map(self.find, tokenizer.get_surface_forms()))
        known_ids = [token_id for token_id, row in enumerate(rows) if row is not None]
        if not known_ids:
            raise ValueError("none of the tokenizer's tokens has a vector")
        values = self.vectors[[row for row in rows if row is not None]]
        embeddings = np.random.default_rng(seed).normal(0, values.std(), (len(rows), self.width))
        embeddings[known_ids] = values
        layer = TokenEmbedding(len(rows), self.width)
        layer.set_weights([embeddings])
        layer.trainable = trainable
        return layer


def l2_normalize(vectors: NDArray[Any]) -> Floats:
    """Normalizes along the last axis. Zero vectors are unchanged."""
    norms = np.sqrt(np.einsum("...i,...i", vectors, vectors))[..., None]
    return np.asarray(vectors / np.where(norms > 0, norms, 1), np.float32)


def _create_read_only_view(array: Floats) -> Floats:
    """Unlike an array's own flag, that of this view cannot be set to writable again."""
    return np.asarray(array.data.toreadonly())


def _to_term_list(terms: Terms) -> Iterable[Term]:
    is_vector = isinstance(terms, np.ndarray) and terms.ndim == 1 and terms.dtype.kind in "fiu"
    return [terms] if isinstance(terms, str) or is_vector else terms  # type: ignore[list-item]


def _select_top_k(scores: Floats, count: int) -> list[int]:
    """Returns the indices of the `count` highest scores, in descending order of score."""
    # A threshold from a strided sample excludes most scores, faster than a full partition.
    sample = scores[:: max(1, int((len(scores) / max(count, 1)) ** 0.5))]
    threshold = np.partition(sample, -count)[-count]
    indices = np.flatnonzero(scores >= threshold)
    return list(indices[np.argsort(-scores[indices], kind="stable")[:count]].tolist())
