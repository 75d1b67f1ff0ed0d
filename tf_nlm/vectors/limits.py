"""Limits that nearest-neighbor search and evaluation share."""

MAX_ANALOGY_WORDS = 30_000
MAX_SCORES_PER_BATCH = 2**24
