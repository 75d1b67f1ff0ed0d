"""Readers for text, labeled texts, tagged sentences and pairs, and named datasets."""

from tf_nlm.data.datasets.registry import load
from tf_nlm.data.examples import Entity, Labelled, Pair, Sound, Tagged
from tf_nlm.data.formats.labeled import read_labelled
from tf_nlm.data.formats.pairs import read_pairs
from tf_nlm.data.formats.report import ReadReport
from tf_nlm.data.formats.tagged import read_tagged
from tf_nlm.data.lines import Lines, read_lines

__all__ = [
    "Entity",
    "Labelled",
    "Lines",
    "Pair",
    "ReadReport",
    "Sound",
    "Tagged",
    "load",
    "read_labelled",
    "read_lines",
    "read_pairs",
    "read_tagged",
]
