"""Positional encodings."""

import numpy as np
from keras import ops

from tf_nlm.ops.tensors import Tensor


def compute_sinusoids(positions: Tensor, width: int) -> Tensor:
    """Returns the sinusoidal encodings `[positions, width]` of Vaswani et al. (2017).

    >>> np.asarray(compute_sinusoids(np.arange(2), 4))[0].tolist()
    [0.0, 1.0, 0.0, 1.0]
    """
    frequencies = (10_000 ** -(np.arange(width) // 2 * 2 / width)).astype(np.float32)
    angles = ops.cast(positions, "float32")[:, None] * frequencies
    return ops.where(np.arange(width) % 2 == 1, ops.cos(angles), ops.sin(angles))
