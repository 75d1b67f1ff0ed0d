"""Packs texts and pairs into encoder inputs: special tokens, windows and padding."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import validate_text_list
from tf_nlm.preprocessing.window_layout import WindowLayout
from tf_nlm.text.tokenizer import Tokenizer

Text = str | Sequence[str]
"""A string, or a pair of them."""
Inputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class EncodedWindow:
    """A text or one window of it. Each token of a text is in `owned_tokens` of one window."""

    text_index: int
    ids: Ids
    owned_tokens: range
    """The indices, in the text, of the tokens whose outputs this window provides."""
    position_offset: int
    """The offset from a token's index in the text to its position in `ids`."""
    second_segment_start: int
    """The position at which the second text of a pair begins."""
    second_owned_tokens: range = range(0)
    """`owned_tokens` for the second text of a pair."""
    second_position_offset: int = 0
    """`position_offset` for the second text of a pair."""

    @property
    def weight(self) -> int:
        """The window's weight in the mean over a text's windows."""
        return max(len(self.owned_tokens) + len(self.second_owned_tokens), 1)


class Packer:
    """Adds the special tokens to texts and pairs, and splits those past `max_length` into windows.

    Args:
        tokenizer: Provides the ids and the special tokens.
        max_length: The maximum length of a row, or `None` for no limit.
        truncation: Whether only the first window is kept, as in transformers.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int | None, truncation: bool) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.truncation = truncation
        self.prefix, self.suffix = tokenizer.get_special_token_ids()
        self.separator = tokenizer.get_separator_ids()

    def get_capacity(self, is_pair: bool) -> int:
        """Returns the maximum number of non-special tokens in a row."""
        separator_length = len(self.separator) if is_pair else 0
        special_count = len(self.prefix) + len(self.suffix) + separator_length
        capacity = (self.max_length or 2**28) - special_count
        if capacity < (2 if is_pair else 1):
            raise ValueError(
                f"a max_length of {self.max_length} leaves no room for text "
                f"after {special_count} special tokens"
            )
        return capacity

    def pack(self, index: int, first: Ids, second: Ids | None = None) -> Iterator[EncodedWindow]:
        """Yields the windows of text `index`, from its ids or those of its two parts."""
        capacity = self.get_capacity(is_pair=second is not None)
        separator = first[:0] if second is None else self.separator
        second = first[:0] if second is None else second
        if len(first) + len(second) <= capacity:  # Fast path without NumPy calls.
            spans = [[(0, len(ids), 0, len(ids)) for ids in (first, second)]]
        else:
            layout = WindowLayout.create(len(first), len(second), capacity, self.truncation, np)
            arrays = layout.locate(np.arange(layout.window_count), np)
            spans = np.transpose(arrays, (2, 0, 1)).tolist()
        for (start, end, *owned), (second_start, second_end, *second_owned) in spans:
            head = [self.prefix, first[start:end], separator]
            ids = np.concatenate([*head, second[second_start:second_end], self.suffix])
            second_position = sum(map(len, head))
            is_pair = len(separator) or len(second)
            yield EncodedWindow(
                text_index=index,
                ids=ids if len(ids) else np.array([self.tokenizer.eos_id], np.int32),
                owned_tokens=range(*owned),
                position_offset=len(self.prefix) - start,
                second_segment_start=second_position if is_pair else max(len(ids), 1),
                second_owned_tokens=range(*second_owned),
                second_position_offset=second_position - second_start,
            )

    def encode(self, texts: Iterable[Text]) -> list[EncodedWindow]:
        """Returns the windows of all `texts`, in order."""
        windows: list[EncodedWindow] = []
        for index, text in enumerate(validate_text_list(texts)):
            if isinstance(text, str):
                windows += self.pack(index, self.tokenizer.encode_for_encoder(text))
            elif hasattr(text, "__len__") and [isinstance(x, str) for x in text] == [True, True]:
                windows += self.pack(index, *map(self.tokenizer.encode_for_encoder, text))
            else:
                raise TypeError(
                    f"text {index} is neither a string nor a pair of strings: {text!r:.60}"
                )
        return windows


def collate_windows(windows: Sequence[EncodedWindow]) -> Inputs:
    """Returns the arguments of `Network.encode` for a batch of windows."""
    ids = pad_sequences([window.ids for window in windows], 0)
    positions = np.arange(ids.shape[1])
    padding_mask = positions < np.array([[len(window.ids)] for window in windows])
    is_second = padding_mask & (
        positions >= np.array([[window.second_segment_start] for window in windows])
    )
    return {"ids": ids, "padding_mask": padding_mask, "segments": is_second.astype(np.int32)}


def pad_sequences(arrays: Sequence[Any], pad_value: int, dtype: type = np.int32) -> NDArray[Any]:
    """Pads `arrays` to the same length with `pad_value`, and stacks them."""
    shape = (len(arrays), max(1, *map(len, arrays)), *np.shape(arrays[0])[1:])
    stacked: NDArray[Any] = np.full(shape, pad_value, dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked
