"""Unicode normalization form C in core ops, from the tables of Python's `unicodedata`."""

import functools
import unicodedata
from typing import Any

import tensorflow as tf

from tf_nlm.serving.tokenizers.code_points import (
    decode_texts,
    encode_texts,
    get_segment_ids,
    group_by_row,
    look_up,
    replace_codes,
    shift_right,
)
from tf_nlm.text.normalization import (
    CODE_POINT_LIMIT,
    create_character_class,
    get_combining_classes,
    get_continuation_characters,
    get_decompositions,
)

# Hangul syllables are composed by arithmetic: see section 3.12 of the Unicode Standard.
SYLLABLE_BASE, LEADING_BASE, VOWEL_BASE, TRAILING_BASE = 0xAC00, 0x1100, 0x1161, 0x11A7
LEADING_COUNT, VOWEL_COUNT, TRAILING_COUNT = 19, 21, 28
SYLLABLE_COUNT = LEADING_COUNT * VOWEL_COUNT * TRAILING_COUNT

MAX_COMPOSITIONS_PER_CLUSTER = 32
"""A character has at most 4 parts. Only a run of certain vowel signs of Unicode 16 has more."""
NO_COMPOSITE = -1


def normalize_nfc(texts: Any) -> Any:
    """Returns `texts`, a vector of valid UTF-8 strings, in NFC.

    A batch in which no character can change costs one regular-expression match.
    """
    may_change = tf.strings.regex_full_match(texts, _get_unstable_pattern())
    return tf.cond(tf.reduce_any(may_change), lambda: _normalize(texts), lambda: texts)


def align_characters(original: Any, normalized: Any) -> tuple[Any, Any]:
    """`tf_nlm.text.normalization.align_characters` for string vectors, with ragged results."""
    original_codes, original_row_ids = decode_texts(original)
    codes, row_ids = decode_texts(normalized)
    is_first = _find_cluster_starts(codes, row_ids)
    original_boundaries = _get_boundaries(_find_cluster_starts(original_codes, original_row_ids))
    clusters = get_segment_ids(is_first)
    cluster_starts = tf.gather(original_boundaries, clusters)
    cluster_ends = tf.gather(original_boundaries, clusters + 1)
    distances_to_end = tf.gather(_get_boundaries(is_first), clusters + 1) - tf.range(tf.size(codes))
    sources = tf.maximum(
        cluster_ends - distances_to_end, cluster_starts + tf.cast(~is_first, tf.int32)
    )
    sources = tf.minimum(sources, cluster_ends - 1)
    lengths = tf.strings.length(original, unit="UTF8_CHAR")
    row_starts = tf.gather(tf.cumsum(lengths, exclusive=True), row_ids)
    starts, ends = tf.where(is_first, cluster_starts, sources), sources + 1
    return (
        group_by_row(starts - row_starts, row_ids, original),
        group_by_row(ends - row_starts, row_ids, original),
    )


def _normalize(texts: Any) -> Any:
    codes, row_ids = decode_texts(texts)
    codes, sources = replace_codes(_get_table_decompositions(), codes)
    row_ids = tf.gather(row_ids, sources)
    return encode_texts(*_compose(*_sort_marks(codes, row_ids), row_ids), texts)


def _sort_marks(codes: Any, row_ids: Any) -> tuple[Any, Any]:
    """Returns the code points in canonical order, and their combining classes."""
    classes = look_up({ord(x): value for x, value in get_combining_classes().items()}, codes, 0)
    run_ids = get_segment_ids((classes == 0) | (row_ids != shift_right(row_ids, -1)))
    keys = tf.cast(run_ids, tf.int64) * 256 + tf.cast(classes, tf.int64)
    marks = tf.where(classes > 0)
    sorted_marks = tf.gather(marks, tf.argsort(tf.gather_nd(keys, marks), stable=True))
    codes = tf.tensor_scatter_nd_update(codes, marks, tf.gather_nd(codes, sorted_marks))
    return codes, tf.tensor_scatter_nd_update(classes, marks, tf.gather_nd(classes, sorted_marks))


def _compose(codes: Any, classes: Any, row_ids: Any) -> tuple[Any, Any]:
    """In each iteration, every cluster composes its first pair that has a composite."""

    def compose_pairs(_: Any, codes: Any, classes: Any, row_ids: Any, clusters: Any) -> Any:
        indices = tf.range(tf.size(codes))
        is_first = clusters != shift_right(clusters, -1)
        is_base = is_first | (classes == 0)
        bases = shift_right(tf.gather(indices[is_base], get_segment_ids(is_base)), 0)
        is_unblocked = ~is_first & ((bases == indices - 1) | (shift_right(classes, 0) < classes))
        candidates = indices[is_unblocked]
        bases = tf.gather(bases, candidates)
        composites = _find_composites(tf.gather(codes, bases), tf.gather(codes, candidates))
        (pairs,) = tf.unstack(tf.where(composites != NO_COMPOSITE), 1, axis=1)
        pair_clusters = tf.gather(clusters, tf.gather(candidates, pairs))
        pairs = pairs[pair_clusters != shift_right(pair_clusters, -1)]
        codes = tf.tensor_scatter_nd_update(
            codes, tf.gather(bases, pairs)[:, None], tf.gather(composites, pairs)
        )
        removed = tf.gather(candidates, pairs)
        is_kept = tf.scatter_nd(removed[:, None], tf.ones_like(removed), tf.shape(codes)) == 0
        return tf.size(pairs) > 0, *(x[is_kept] for x in (codes, classes, row_ids, clusters))

    clusters = get_segment_ids(_find_cluster_starts(codes, row_ids))
    _, codes, _, row_ids, _ = tf.while_loop(
        lambda has_changed, *_: has_changed,
        compose_pairs,
        (tf.constant(True), codes, classes, row_ids, clusters),
        shape_invariants=(tf.TensorShape([]), *[tf.TensorShape([None])] * 4),
        maximum_iterations=MAX_COMPOSITIONS_PER_CLUSTER,
    )
    return codes, row_ids


def _find_composites(firsts: Any, seconds: Any) -> Any:
    # No second character beyond the limit composes, and clipping keeps the keys distinct.
    clipped = tf.minimum(seconds, CODE_POINT_LIMIT - 1)
    keys = tf.cast(firsts, tf.int64) * CODE_POINT_LIMIT + tf.cast(clipped, tf.int64)
    composites = look_up(_get_composites(), keys, NO_COMPOSITE)

    leading, vowel = firsts - LEADING_BASE, seconds - VOWEL_BASE
    has_vowel = _is_in_range(leading, 0, LEADING_COUNT) & _is_in_range(vowel, 0, VOWEL_COUNT)
    syllables = SYLLABLE_BASE + (leading * VOWEL_COUNT + vowel) * TRAILING_COUNT
    composites = tf.where(has_vowel, syllables, composites)

    syllable, trailing = firsts - SYLLABLE_BASE, seconds - TRAILING_BASE
    is_lv_syllable = _is_in_range(syllable, 0, SYLLABLE_COUNT) & (syllable % TRAILING_COUNT == 0)
    has_trailing = is_lv_syllable & _is_in_range(trailing, 1, TRAILING_COUNT)
    return tf.where(has_trailing, firsts + trailing, composites)


def _is_in_range(values: Any, start: int, stop: int) -> Any:
    return (values >= start) & (values < stop)


def _find_cluster_starts(codes: Any, row_ids: Any) -> Any:
    continuations = dict.fromkeys(map(ord, get_continuation_characters()), 1)
    return (look_up(continuations, codes, 0) == 0) | (row_ids != shift_right(row_ids, -1))


def _get_boundaries(is_start: Any) -> Any:
    return tf.cast(tf.where(tf.concat([is_start, [True]], 0))[:, 0], tf.int32)


@functools.cache
def _get_table_decompositions() -> dict[str, str]:
    """Omits the Hangul syllables, which would only be composed again."""
    return {x: parts for x, parts in get_decompositions().items() if not _is_syllable(x)}


def _is_syllable(character: str) -> bool:
    return 0 <= ord(character) - SYLLABLE_BASE < SYLLABLE_COUNT


@functools.cache
def _get_composites() -> dict[int, int]:
    """Returns the primary composites, by a key made of their two code points."""
    composites = {}
    for character in _get_table_decompositions():
        if unicodedata.is_normalized("NFC", character):
            first, second = (int(x, 16) for x in unicodedata.decomposition(character).split())
            composites[first * CODE_POINT_LIMIT + second] = ord(character)
    return composites


@functools.cache
def _get_unstable_pattern() -> str:
    excluded = [x for x in get_decompositions() if not unicodedata.is_normalized("NFC", x)]
    return f"(?s).*{create_character_class([*excluded, *get_continuation_characters()])}.*"
