"""The fused cross-entropy ops, with native kernels and a portable fallback."""

import keras  # noqa: F401  (first: see tf_nlm._register_with_keras)

from tf_nlm.common.types import IGNORE
from tf_nlm.ops.cross_entropy import linear_cross_entropy, softmax_cross_entropy
from tf_nlm.ops.dispatch import use_portable
from tf_nlm.ops.gradient_check import gradient_errors

__all__ = [
    "IGNORE",
    "gradient_errors",
    "linear_cross_entropy",
    "softmax_cross_entropy",
    "use_portable",
]
