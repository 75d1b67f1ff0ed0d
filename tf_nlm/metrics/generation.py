"""BLEU and error rates of generated texts against their references."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True)
class Bleu:
    bleu: float
    """From 0 to 100."""
    texts: int


@dataclass(frozen=True)
class ErrorRates:
    word_error_rate: float
    character_error_rate: float
    word_count: int


def compute_translation_bleu(texts: Sequence[str], references: Sequence[str]) -> Bleu:
    """Returns default (cased) sacreBLEU, on characters if the references are mostly Chinese."""
    from sacrebleu import BLEU

    cjk_count = sum(bool(re.search("[\u3040-\u9fff]", text)) for text in references)
    metric = BLEU(force=True, tokenize="zh" if 2 * cjk_count > len(references) else "13a")
    return Bleu(metric.corpus_score(texts, [references]).score, len(texts))


def compute_caption_bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> Bleu:
    """Returns BLEU-4 against all references of each image, lowercased and without punctuation."""
    from sacrebleu import BLEU

    def normalize_caption(text: str) -> str:
        return " ".join(re.findall(r"\w+(?:['-]\w+)*", text.lower()))

    streams = list(zip_longest(*(map(normalize_caption, captions) for captions in references)))
    metric = BLEU(force=True, tokenize="none")
    return Bleu(metric.corpus_score(list(map(normalize_caption, texts)), streams).score, len(texts))


def compute_error_rates(texts: Sequence[str], references: Sequence[str]) -> ErrorRates:
    import jiwer

    expected, actual = ([" ".join(text.split()) for text in side] for side in (references, texts))
    word_count = sum(len(text.split()) for text in references)
    return ErrorRates(
        float(jiwer.wer(expected, actual)), float(jiwer.cer(expected, actual)), word_count
    )


def group_by_key(keys: Sequence[Hashable], values: Sequence[str]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    return groups
