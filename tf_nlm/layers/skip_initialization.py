"""Skips the random initialization of weights about to be loaded, which takes seconds for GPT-2."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from keras import ops

from tf_nlm.ops.tensors import Tensor

_is_loading = contextvars.ContextVar("is_loading", default=False)


@contextlib.contextmanager
def skip_initialization() -> Iterator[None]:
    """Initializes large weights that are created in this context with zeros."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def get_initializer(initializer: Callable[..., Tensor]) -> Any:
    return (lambda shape, dtype: ops.zeros(shape, dtype)) if _is_loading.get() else initializer
