"""The standard benchmarks of word vectors: analogies and human similarity ratings."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tf_nlm.data.formats.delimited import DELIMITERS
from tf_nlm.data.lines import Lines
from tf_nlm.vectors.limits import MAX_ANALOGY_WORDS, MAX_SCORES_PER_BATCH

if TYPE_CHECKING:
    from tf_nlm.vectors.word_vectors import WordVectors

Question = tuple[str, list[str]]
"""A section name and four words."""
Rating = tuple[str, str, float]

_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
_INVALID_RATING = re.compile(r"(?i)|nan|n/?a|null|none|-|[-+]?inf(inity)?|#.*|\D*\d+[.,]\d+\D*")
"""Distinguishes a first row with a missing or malformed rating from a header."""


@dataclass(frozen=True)
class AnalogyScore:
    accuracy: float
    questions: int
    """The number of evaluated questions. The `skipped` ones have a word with no vector."""
    skipped: int
    sections: dict[str, float]


@dataclass(frozen=True)
class SimilarityScore:
    spearman: float
    pearson: float
    pairs: int
    skipped: int


def score_analogies(vectors: "WordVectors", questions: list[Question]) -> AnalogyScore:
    word_ids = vectors.casefolded_index
    evaluated = [x for x in questions if all(word.casefold() in word_ids for word in x[1])]
    if not evaluated:
        raise ValueError(f"none of the {len(questions)} questions has vectors for all four words")
    canonical_ids = np.array([word_ids[word.casefold()] for word in vectors.words])
    has_case_variants = len(word_ids) < len(vectors)
    question_ids = np.array(
        [[word_ids[word.casefold()] for word in words] for _, words in evaluated]
    )
    normalized = vectors.units
    is_correct = []
    batch_count = math.ceil(len(question_ids) * len(normalized) / MAX_SCORES_PER_BATCH)
    for batch in np.array_split(question_ids, batch_count):
        scores = (
            normalized[batch[:, 1]] - normalized[batch[:, 0]] + normalized[batch[:, 2]]
        ) @ normalized.T
        for input_ids in batch.T[:3]:
            if has_case_variants:
                scores[canonical_ids == input_ids[:, None]] = -np.inf
            else:
                scores[range(len(batch)), input_ids] = -np.inf
        is_correct += list(canonical_ids[scores.argmax(axis=1)] == batch[:, 3])
    sections: dict[str, list[bool]] = {}
    for (section, _), result in zip(evaluated, is_correct, strict=True):
        sections.setdefault(section, []).append(result)
    section_accuracies = {name: float(np.mean(results)) for name, results in sections.items()}
    return AnalogyScore(
        float(np.mean(is_correct)),
        len(evaluated),
        len(questions) - len(evaluated),
        section_accuracies,
    )


def score_similarity(vectors: "WordVectors", ratings: list[Rating]) -> SimilarityScore:
    from scipy.stats import pearsonr, spearmanr

    word_ids = vectors.casefolded_index
    evaluated = [
        (word_ids[first.casefold()], word_ids[second.casefold()], rating)
        for first, second, rating in ratings
        if first.casefold() in word_ids and second.casefold() in word_ids
    ]
    if len(evaluated) < 2:
        raise ValueError(
            f"expected at least 2 pairs with vectors for both words, not {len(evaluated)}"
        )
    first_ids, second_ids, human_ratings = map(list, zip(*evaluated, strict=True))
    cosines = np.sum(vectors.units[first_ids] * vectors.units[second_ids], axis=1)
    spearman = float(spearmanr(cosines, human_ratings).statistic)
    pearson = float(pearsonr(cosines, human_ratings).statistic)
    return SimilarityScore(spearman, pearson, len(evaluated), len(ratings) - len(evaluated))


def score_file(vectors: "WordVectors", file: Lines) -> AnalogyScore | SimilarityScore:
    """Evaluates similarity ratings or analogies, depending on the content of `file`."""
    *_, (_, last_row) = _iterate_rows(file)
    fields = list(filter(None, last_row))
    if any(_parse_number(x) is not None for x in (fields[2:] if len(fields) == 4 else fields)):
        return score_similarity(vectors, read_ratings(file))
    return score_analogies(vectors.commonest(MAX_ANALOGY_WORDS), read_analogies(file))


def read_analogies(file: Lines) -> list[Question]:
    questions, section = [], ""
    for line_number, row in _iterate_rows(file):
        fields = list(filter(None, row)) or [""]
        if fields[0].startswith(":"):
            section = " ".join(fields).removeprefix(":").strip()
        elif len(fields) == 4:
            questions.append((section, fields))
        elif questions or section:  # Earlier rows are titles.
            raise ValueError(
                f"{file.path}, line {line_number}: expected four words, not {len(fields)}"
            )
    if not questions:
        raise ValueError(f"{file.path} has no line of four words")
    return questions


def read_ratings(file: Lines) -> list[Rating]:
    """Reads two words and a rating from each row. Rows above the first rating are titles."""
    rows = list(_iterate_rows(file))
    columns = _find_rating_columns([fields for _, fields in rows])
    if columns is None:
        raise ValueError(
            f"{file.path} has no row of two words and then a number; expected two columns of "
            "words and one of ratings"
        )
    ratings = []
    for line_number, fields in rows:
        is_complete = len(fields) > max(columns)
        first, second, text = (fields[x] if is_complete else "" for x in columns)
        if first and second and (rating := _parse_number(text)) is not None:
            ratings.append((first, second, rating))
        elif ratings or (first and second and _INVALID_RATING.fullmatch(text)):
            raise ValueError(
                f"{file.path}, line {line_number}: expected two words and a number in column "
                f"{columns[2] + 1}; received {str(fields)[:80]}"
            )
    if not ratings:
        raise ValueError(f"{file.path} has no row of two words and then a number")
    return ratings


def _find_rating_columns(rows: list[list[str]]) -> tuple[int, int, int] | None:
    """Returns the first two text columns, and the first numeric one after them or the only one."""
    text_counts: Counter[int] = Counter()
    number_counts: Counter[int] = Counter()
    for fields in rows:
        is_number = {index: _parse_number(x) is not None for index, x in enumerate(fields) if x}
        if len(is_number) >= 3 and any(is_number.values()):
            number_counts.update(index for index in is_number if is_number[index])
            text_counts.update(index for index in is_number if not is_number[index])
    word_columns = sorted(text_counts - number_counts)[:2]
    number_columns = sorted(x for x in number_counts if number_counts[x] >= text_counts[x])
    if len(word_columns) < 2:
        return None
    later_columns = [index for index in number_columns if index > word_columns[1]]
    if not later_columns and len(number_columns) != 1:
        return None
    return word_columns[0], word_columns[1], (later_columns or number_columns)[0]


def _parse_number(text: str) -> float | None:
    text = unicodedata.normalize("NFKC", text)  # For full-width digits and punctuation.
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _iterate_rows(file: Lines) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and fields of each line that is neither blank nor a comment."""
    lines = [
        (line_number, line)
        for line_number, line in enumerate(file, start=1)
        if line.strip(f'{DELIMITERS} "')[:1] not in ("", "#")
    ]
    if not lines:
        raise ValueError(f"{file.path} contains only comments and blank lines")
    delimiter = next((x for x in DELIMITERS if lines[-1][1].count(x) > 1), None)
    for line_number, line in lines:
        fields = next(csv.reader([line], delimiter=delimiter)) if delimiter else line.split()
        yield line_number, [field.strip() for field in fields]
