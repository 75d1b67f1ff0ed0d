"""Type aliases and constants that every package shares."""

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""The label of a position that is not scored, such as padding."""


Floats = NDArray[np.float32]


Ids = NDArray[np.int32]
