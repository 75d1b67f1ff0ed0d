"""BERT's pre-training batches."""

import numpy as np

from tf_nlm.common.types import IGNORE, Ids
from tf_nlm.data.batches import Batch, create_shuffled_batches
from tf_nlm.preprocessing.packing import EncodedWindow, collate_windows, pad_sequences
from tf_nlm.text.word_piece_tokenizer import WordPieceTokenizer

PREDICTED_FRACTION = 0.15
MASKED_FRACTION, REPLACED_FRACTION = 0.8, 0.1
"""Fractions of the predicted tokens. The remaining ones are left unchanged."""


def create_masked_batches(
    tokenizer: WordPieceTokenizer,
    stream: Ids,
    batch_size: int,
    length: int,
    has_pairs: bool,
    random: np.random.Generator | None,
) -> list[Batch]:
    """Returns rows of at most `length` ids from `stream`, with `positions` to predict and labels.

    With `has_pairs`, a row has two segments, split at a line end if it has one. In half of the rows
    the second segment comes from another row, and `is_random` is 1.
    """
    generator = random or np.random.default_rng(0)
    capacity = length - 2 - has_pairs
    if capacity < 2:
        raise ValueError(f"sequence_length must be at least {4 + has_pairs}, not {length}")
    is_line_end = stream == tokenizer.line_end_id
    is_line_start = np.roll(is_line_end, 1)[~is_line_end]
    # A random offset varies the rows per epoch.
    offset = int(generator.integers(len(is_line_start))) if random else 0
    split_indices = range(capacity, len(is_line_start), capacity)
    texts, line_starts = (
        np.split(np.roll(x, offset), split_indices) for x in (stream[~is_line_end], is_line_start)
    )
    non_special_ids = np.setdiff1d(
        np.arange(tokenizer.vocabulary_size),
        list(map(tokenizer.convert_token_to_id, tokenizer.special_tokens)),
    )

    def create_example(index: int) -> tuple[EncodedWindow, Ids, Ids, bool]:
        ids, is_random = texts[index], False
        segments = [ids]
        if has_pairs:
            (ends,) = np.nonzero(line_starts[index][1:])
            split_index = 1 + generator.choice(ends if len(ends) else max(len(ids) - 1, 1))
            other_index = generator.integers(len(texts))
            is_random = bool(generator.random() < 0.5 and abs(other_index - index) > 1)
            # A random segment also starts at a line start; otherwise that would leak the label.
            start = np.argmax(line_starts[other_index]) if len(ends) else 0
            other_ids = np.concatenate(texts[other_index : other_index + 2])
            random_segment = other_ids[start:][: len(ids) - split_index]
            segments = [ids[:split_index], random_segment if is_random else ids[split_index:]]
        row = np.concatenate(
            [[tokenizer.start_id], *(np.append(segment, tokenizer.eos_id) for segment in segments)],
            dtype=np.int32,
        )
        (maskable_positions,) = np.nonzero((row != tokenizer.start_id) & (row != tokenizer.eos_id))
        predicted_count = max(1, round(len(maskable_positions) * PREDICTED_FRACTION))
        positions = generator.permutation(maskable_positions)[:predicted_count]
        labels = row[positions]
        uniform_samples = generator.random(len(positions))
        row[positions] = np.select(
            [
                uniform_samples < MASKED_FRACTION,
                uniform_samples < MASKED_FRACTION + REPLACED_FRACTION,
            ],
            [tokenizer.mask_id, generator.choice(non_special_ids, len(positions))],
            labels,
        )
        window = EncodedWindow(index, row, range(0), 0, len(segments[0]) + 2)
        return window, positions, labels, is_random

    batches: list[Batch] = []
    for indices in create_shuffled_batches(list(map(len, texts)), batch_size, random):
        rows, positions, labels, is_random = zip(*map(create_example, indices), strict=True)
        inputs = {**collate_windows(rows), "positions": pad_sequences(positions, 0)}
        if has_pairs:
            inputs["is_random"] = np.array(is_random, np.int32)
        batches.append((inputs, pad_sequences(labels, IGNORE)))
    return batches
