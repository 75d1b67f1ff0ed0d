import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import tiny
from tf_nlm.inference import batching
from tf_nlm.inference.batching import BatchLimits, map_batches

MASKED_LINES = [f"{line} [MASK]" for line in tiny.LINES]
CALLS = {
    "language_model": lambda model: [model.score(tiny.LINES), model.generate(tiny.LINES, 3)],
    "masked": lambda model: [[x.token for (x,) in model.fill_mask(MASKED_LINES, top_k=1)]],
    "classifier": lambda model: [model.logits(tiny.LINES)],
    "tagger": lambda model: [list(map(repr, model.tag(tiny.LINES)))],
    "translator": lambda model: [model.translate(tiny.LINES, num_beams=1)],
    "recognizer": lambda model: [model.transcribe(list(map(tiny.create_tone, tiny.TONES)))],
}


@given(st.lists(st.integers(1, 200)), st.integers(1, 9), st.integers(1, 400), st.integers(1, 2))
def test_map_batches_keeps_order_and_limits(lengths, max_size, max_tokens, thread_count):
    def check_batch(indices):
        assert len(indices) <= max_size
        assert len(indices) == 1 or len(indices) * max(lengths[i] for i in indices) <= max_tokens
        return indices

    items, limits = list(range(len(lengths))), BatchLimits(max_size, max_tokens)
    assert map_batches(check_batch, items, lengths, limits, thread_count) == items


@pytest.mark.parametrize("name", CALLS)
def test_task_batch_limits_change_batches_but_not_results(name, monkeypatch):
    model, _ = tiny.FACTORIES[name]()
    expected_results = CALLS[name](model)
    batch_sizes, bucket_by_length = set(), batching.bucket_by_length

    def record_batches(*arguments):
        batches = list(bucket_by_length(*arguments))
        batch_sizes.update(map(len, batches))
        return batches

    monkeypatch.setattr(batching, "bucket_by_length", record_batches)
    for max_size, max_tokens, expected_size in ((2, None, 2), (None, 1, 1)):
        batch_sizes.clear()
        model.max_batch_size, model.max_batch_tokens = max_size, max_tokens
        for actual, expected in zip(CALLS[name](model), expected_results, strict=True):
            is_numeric = isinstance(expected, np.ndarray)
            assert actual == (pytest.approx(expected, abs=1e-4) if is_numeric else expected)
        assert max(batch_sizes) == expected_size


def test_task_rejects_batch_limit_below_one(lm):
    lm.max_batch_size = 0
    with pytest.raises(ValueError, match="max_batch_size"):
        lm.score(["A dog"])
