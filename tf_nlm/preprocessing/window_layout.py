"""Computes the window offsets for a long text or pair.

Python and the exports share this arithmetic: `xp` is `numpy` or `tensorflow`, and every value is
an integer or an array of them. A single text is a pair whose second text is empty.
"""

from typing import Any, NamedTuple, Self

MARGIN_DIVISOR = 8
"""At each inner edge, an eighth of a window is context for the tokens that the window owns."""


class Span(NamedTuple):
    """One text's token range in a window, and the subrange whose outputs the window provides."""

    start: Any
    end: Any
    owned_start: Any
    owned_end: Any


class WindowLayout(NamedTuple):
    """The window count of a pair, and each text's length and capacity per window."""

    window_count: Any
    first_length: Any
    first_capacity: Any
    second_length: Any
    second_capacity: Any

    @classmethod
    def create(
        cls, first_length: Any, second_length: Any, capacity: int, truncation: bool, xp: Any
    ) -> Self:
        """Divides the `capacity` of a window between the two texts.

        The shorter text is repeated in each window of the longer. If it would take more than three
        quarters of the capacity, each text gets half and their windows advance together. With
        `truncation` there is one window, by the `longest_first` rule of transformers.
        """
        shorter = xp.minimum(first_length, second_length)
        max_whole_length = capacity // 2 if truncation else capacity * 3 // 4
        shorter_capacity = xp.where(shorter <= max_whole_length, shorter, capacity // 2)
        first_capacity = xp.where(
            first_length <= second_length, shorter_capacity, capacity - shorter_capacity
        )
        second_capacity = capacity - first_capacity
        if truncation:
            first_length = xp.minimum(first_length, first_capacity)
            second_length = xp.minimum(second_length, second_capacity)
        window_count = xp.maximum(
            _count_windows(first_length, first_capacity, xp),
            _count_windows(second_length, second_capacity, xp),
        )
        return cls(window_count, first_length, first_capacity, second_length, second_capacity)

    def locate(self, window_index: Any, xp: Any) -> tuple[Span, Span]:
        """Returns the spans of the first and the second text in each window."""

        def locate_text(length: Any, capacity: Any) -> Span:
            count = _count_windows(length, capacity, xp)
            index = window_index * count // self.window_count
            is_repeated = index == (window_index - 1) * count // self.window_count
            start = index * _get_stride(capacity, xp)
            margin = capacity // MARGIN_DIVISOR
            owned_start = xp.where(index == 0, start, start + margin)
            owned_end = xp.where(index == count - 1, length, start + capacity - margin)
            owned_end = xp.where(is_repeated, owned_start, owned_end)
            return Span(start, xp.minimum(start + capacity, length), owned_start, owned_end)

        return (
            locate_text(self.first_length, self.first_capacity),
            locate_text(self.second_length, self.second_capacity),
        )


def _get_stride(capacity: Any, xp: Any) -> Any:
    return xp.maximum(capacity - 2 * (capacity // MARGIN_DIVISOR), 1)


def _count_windows(length: Any, capacity: Any, xp: Any) -> Any:
    return 1 - xp.minimum(capacity - length, 0) // _get_stride(capacity, xp)
