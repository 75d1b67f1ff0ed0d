"""Measures and removes one direction of bias: Bolukbasi et al. (2016), "Man is to Computer
Programmer as Woman is to Homemaker? Debiasing Word Embeddings"."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tf_nlm.common.types import Floats
from tf_nlm.common.validation import validate_text_list
from tf_nlm.vectors.word_vectors import WordVectors, l2_normalize

Pairs = Sequence[Sequence[str]]


def bias_direction(vectors: WordVectors, pairs: Pairs) -> Floats:
    """Computes the first singular vector of the differences within word pairs.

    Args:
        vectors: The word vectors.
        pairs: Pairs that define the bias, such as `[("she", "he")]`.

    Returns:
        A unit vector that points toward the first word of the pairs.

    Raises:
        ValueError: If `pairs` is malformed, has an unknown word, or has only zero differences.
    """
    _check_pairs(pairs)
    differences = np.array([np.subtract(*l2_normalize(vectors[pair])) for pair in pairs])
    if not differences.any():
        raise ValueError("`pairs` must contain words whose vectors differ; all differences are 0")
    direction: Floats = np.linalg.svd(differences, full_matrices=False).Vh[0]
    return direction if differences.sum(axis=0) @ direction >= 0 else -direction


def measure_bias(vectors: WordVectors, words: Iterable[str], pairs: Pairs) -> dict[str, float]:
    """Computes the cosine similarity of each word with `bias_direction(vectors, pairs)`.

    Args:
        vectors: The word vectors.
        words: The words to measure.
        pairs: Pairs that define the bias.

    Returns:
        The cosine by word. The mean absolute value is the paper's direct bias.
    """
    words = list(validate_text_list(words))
    cosines = l2_normalize(vectors[words]) @ bias_direction(vectors, pairs)
    return dict(zip(words, cosines.tolist(), strict=True))


def debias(
    vectors: WordVectors, pairs: Pairs, equalize: Pairs = (), keep: Iterable[str] = ()
) -> WordVectors:
    """Projects out the bias direction of `pairs`.

    This hides a bias more than it removes it: words with a similar bias remain neighbors (Gonen and
    Goldberg 2019).

    Args:
        vectors: The word vectors, which are not modified.
        pairs: Pairs that define the direction. They are also equalized.
        equalize: Additional pairs to make equidistant from every neutral word.
        keep: Words whose meaning includes the direction, and which are only normalized. Every word
            outside `pairs`, `equalize` and `keep` is neutralized.

    Returns:
        New L2-normalized vectors.

    Raises:
        ValueError: If a pair is malformed, a word is unknown, or a word is in two pairs.
    """
    direction = bias_direction(vectors, pairs)
    unit_vectors = vectors.units
    result = l2_normalize(unit_vectors - np.outer(unit_vectors @ direction, direction))
    kept_indices = list(map(vectors.index, validate_text_list(keep)))
    result[kept_indices] = unit_vectors[kept_indices]
    _check_pairs([*pairs, *equalize])
    unique_pairs = {frozenset(pair): pair for pair in (*pairs, *equalize)}.values()
    word, pair_count = Counter(word for pair in unique_pairs for word in pair).most_common(1)[0]
    if pair_count > 1:
        raise ValueError(f"{word!r} is in two pairs, and can be equalized with one word only")
    for pair in unique_pairs:
        first, second = map(vectors.index, pair)
        midpoint = (unit_vectors[first] + unit_vectors[second]) / 2
        midpoint -= (midpoint @ direction) * direction
        sign = 1 if (unit_vectors[first] - unit_vectors[second]) @ direction >= 0 else -1
        offset = sign * np.sqrt(max(1 - midpoint @ midpoint, 0)) * direction
        result[first], result[second] = midpoint + offset, midpoint - offset
    return WordVectors(vectors.words, result, copy=False)


def _check_pairs(pairs: Pairs) -> None:
    if not pairs or any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise ValueError(
            f'expected a list of pairs of words, such as [("she", "he")]; received {pairs!r:.80}'
        )
