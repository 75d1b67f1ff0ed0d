"""The loss options that the native and portable implementations share."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CrossEntropyOptions:
    ignore_class: int
    label_smoothing: float
    z_loss: float

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1]. Received: {self.label_smoothing}")
        if not 0 <= self.z_loss < math.inf:
            raise ValueError(f"z_loss must be finite and at least 0. Received: {self.z_loss}")
