"""The bounded cache of traced functions."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
from keras import ops

from tf_nlm.ops import dispatch
from tf_nlm.ops.fork_guard import check_not_forked

Signature = list[tuple[tuple[int | None, ...], str]]

MAX_FUNCTIONS = 16


class FunctionCache:
    """A least-recently-used cache of traced functions.

    Args:
        get_settings: Returns the owner's attributes that traces depend on. They are part of each
            key, so a changed attribute causes a new trace.
        get_variables: Returns the variables that the functions read. Only JAX needs them.
        max_functions: The capacity of the cache.
    """

    def __init__(
        self,
        get_settings: Callable[[], Hashable] = tuple,
        get_variables: Callable[[], Sequence[keras.Variable]] = tuple,
        max_functions: int = MAX_FUNCTIONS,
    ) -> None:
        self._get_settings = get_settings
        self._get_variables = get_variables
        self._max_functions = max_functions
        self._functions: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._functions)

    def clear(self) -> None:
        """Drops every trace. Call it after replacing a variable."""
        with self._lock:
            self._functions.clear()

    def get_function(
        self,
        name: Hashable,
        function: Callable[..., Any],
        signature: Signature,
        has_static_shapes: bool = False,
    ) -> Any:
        """Returns `function`, traced once for every batch size and length.

        Args:
            name: Identifies `function` and the Python values that it closes over.
            function: Takes one tensor for each entry of `signature`.
            signature: The shape and dtype of each argument.
            has_static_shapes: Whether all shapes follow from those of the arguments. JAX compiles
                such a function once for each shape, and runs any other eagerly.
        """
        check_not_forked()
        backend = keras.backend.backend()
        if backend != "tensorflow" and not (backend == "jax" and has_static_shapes):
            return lambda *inputs: function(*map(ops.convert_to_tensor, inputs))
        key = name, tuple(signature), self._get_settings(), dispatch.get_fallback_reason()
        with self._lock:
            if key in self._functions:
                self._functions.move_to_end(key)
            elif backend == "jax":
                self._functions[key] = _compile_with_jax(function, self._get_variables())
            else:
                self._functions[key] = _trace_with_tensorflow(function, signature)
            if len(self._functions) > self._max_functions:
                self._functions.popitem(last=False)
            return self._functions[key]


def _trace_with_tensorflow(function: Callable[..., Any], signature: Signature) -> Any:
    import tensorflow as tf

    specs = [tf.TensorSpec(*spec) for spec in signature]
    # A concrete function takes half as long to call, which matters for one short input.
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return lambda *inputs: traced(
        *(tf.convert_to_tensor(x, spec.dtype) for x, spec in zip(inputs, specs, strict=True))
    )


def _compile_with_jax(function: Callable[..., Any], variables: Sequence[keras.Variable]) -> Any:
    import jax

    # The weights are arguments: as constants they would go stale after a training step.
    @jax.jit
    def run_stateless(values: list[Any], *inputs: Any) -> Any:
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*inputs)

    return lambda *inputs: run_stateless([variable.value for variable in variables], *inputs)
