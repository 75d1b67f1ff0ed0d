"""Splits a token stream into batches for truncated backpropagation through time."""

import numpy as np

from tf_nlm.common.types import IGNORE, Ids
from tf_nlm.data.batches import Batch, LazyBatches
from tf_nlm.data.stream import BLOCK_SIZE, TokenStream


class BpttBatches(LazyBatches):
    """Lazily loaded batches of inputs and labels, each `[batch_size, length]`.

    Each row of a window continues the same row of the previous window. Only the ends are padded.
    With `random`, a third of the windows are 25% shorter and a third 25% longer: three lengths
    only, because each length recompiles a compiled step. `shift` is the number of ids that are
    rotated from the end of the stream to its start.
    """

    def __init__(
        self,
        stream: TokenStream,
        start_id: int,
        batch_size: int,
        length: int,
        random: np.random.Generator | None = None,
        shift: int = 0,
    ) -> None:
        if batch_size < 1 or length < 1:
            raise ValueError(
                f"batch_size and sequence_length must be at least 1, not {batch_size} and {length}"
            )
        row_length = -(-len(stream) // batch_size)
        length = min(length, row_length)
        lengths = np.full(-(-row_length // length), length)
        if random is not None:
            varied_count = (len(lengths) - 1) // 3
            lengths[: 2 * varied_count] += np.repeat([-(length // 4), length // 4], varied_count)
            random.shuffle(lengths[:-1])
        self.batch_size = batch_size
        self.length = length if lengths.min() == lengths.max() else None
        """The length of every window, or `None` if the lengths differ."""
        window_offsets = np.append(0, np.cumsum(lengths))
        windows_per_shard = max(1, BLOCK_SIZE // (batch_size * length))
        shard_starts = range(0, len(lengths), windows_per_shard)

        def load_shard(shard: int) -> list[Batch]:
            first_window = shard_starts[shard]
            bounds = window_offsets[first_window : first_window + windows_per_shard + 1]
            labels = np.full((batch_size, bounds[-1] - bounds[0]), IGNORE, np.int32)
            ids = np.full_like(labels, start_id)
            for row in range(batch_size):
                start = row * row_length + int(bounds[0])
                stop = min(start + labels.shape[1], (row + 1) * row_length, len(stream))
                if start < stop:
                    tokens = _read_circular(stream, start - 1 - shift, stop - start + 1)
                    ids[row, : stop - start], labels[row, : stop - start] = tokens[:-1], tokens[1:]
            if shard == 0:
                ids[0, 0] = start_id
            splits = bounds[1:-1] - bounds[0]
            pairs = zip(np.split(ids, splits, 1), np.split(labels, splits, 1), strict=True)
            return [
                ({"ids": x, "window": np.full(batch_size, window_index, np.int32)}, y)
                for window_index, (x, y) in enumerate(pairs, start=first_window)
            ]

        counts = [min(windows_per_shard, len(lengths) - start) for start in shard_starts]
        super().__init__(counts, load_shard)


def _read_circular(stream: TokenStream, start: int, count: int) -> Ids:
    start %= len(stream)
    return np.concatenate(
        [stream[start : start + count], stream[: max(start + count - len(stream), 0)]]
    )
