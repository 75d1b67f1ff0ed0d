"""Rejects a stored configuration that describes a much larger network than its weights file."""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

Shapes = Mapping[str, Sequence[int]]

_LAYER_COUNT_OPTIONS = ("num_layers", "num_highways", "depth", "depths", "order")
_DIMENSION_OPTIONS = ("context", "filters", "max_length", "projection", "sizes", "stride")
# An unused option has no weights, and a small mismatch is better reported by the weight's name.
_LAYER_COUNT_MARGIN, _DIMENSION_MARGIN, _PARAMETER_MARGIN = 64, 4096, 2**22
_FIXED_LIMITS = {
    ("Transformer", "context"): 16_384,
    ("TopicRNN", "topic_context"): 16_384,
    ("ResNet", "image_size"): 2048,
}
"""By network and option, the sizes that allocate memory but are in no weight's shape."""

_add_weight_lock = threading.RLock()


class _ParameterLimitExceeded(BaseException):
    """Not an `Exception`, which Keras would rewrite or catch while it builds a layer."""


@contextlib.contextmanager
def enforce_stored_sizes(
    options: Mapping[str, Any], shapes: Shapes, origin: object
) -> Iterator[None]:
    """Limits the size of a network that is built in this context to that of its stored weights.

    It bounds the time and memory of the build. It does not compare each weight's name and shape.

    Args:
        options: The network's constructor arguments, as in `deserialize_network`.
        shapes: The shape of each stored weight. The names and the order of axes do not matter.
        origin: The weights file, for error messages.

    Raises:
        ValueError: If an option, or the weights created in the block, exceed the stored sizes.
    """
    _check_options(options, [shape for shape in shapes.values() if all(shape)], origin)
    parameter_count = sum(map(math.prod, shapes.values()))
    try:
        with _limit_parameters(parameter_count + _PARAMETER_MARGIN):
            yield
    except _ParameterLimitExceeded as error:
        raise ValueError(
            f"{origin} does not fit the network: it holds {parameter_count:,} parameters, and the "
            f"configured sizes need more, including {error}"
        ) from None


def _check_options(options: Mapping[str, Any], shapes: list[Sequence[int]], origin: object) -> None:
    """Checks the options that cause allocations before a constructor creates its first weight."""
    network_name = str(options.get("name", ""))
    if ">" in network_name:  # The options of a plugin's network may have any meaning.
        return
    max_layer_count = max(len(shapes), _LAYER_COUNT_MARGIN)
    max_dimension = max([_DIMENSION_MARGIN, *(size for shape in shapes for size in shape)])
    for key, value in options.items():
        if isinstance(value, Mapping):
            _check_options(value, shapes, origin)
            continue
        values = value if isinstance(value, list | tuple) else [value]
        sizes = [abs(size) for size in values if isinstance(size, int | float)]
        if (limit := _FIXED_LIMITS.get((network_name, key))) is not None:
            if sum(sizes) > limit:
                raise ValueError(f"{origin}: {key} must be at most {limit:,}; received {value}")
        elif len(values) > max_layer_count or (
            key in _LAYER_COUNT_OPTIONS and sum(sizes) > max_layer_count
        ):
            raise ValueError(
                f"{origin} does not fit the network: it holds {len(shapes)} weights, too few for "
                f"{key}={value!r:.80}"
            )
        elif _is_dimension(key) and max(sizes, default=0) > max_dimension:
            raise ValueError(
                f"{origin} does not fit the network: none of its weights is large enough for "
                f"{key}={value!r:.80}"
            )


def _is_dimension(key: str) -> bool:
    return key.endswith("width") or key.startswith("num_") or key in _DIMENSION_OPTIONS


@contextlib.contextmanager
def _limit_parameters(max_parameter_count: int) -> Iterator[None]:
    """Counts each weight that this thread creates, before it is allocated.

    Keras has no hook for that, so `Layer.add_weight` is wrapped for the duration of the block.
    """
    thread_id = threading.get_ident()
    parameter_count = 0

    def add_counted_weight(layer: keras.layers.Layer, *args: Any, **kwargs: Any) -> Any:
        nonlocal parameter_count
        shape = kwargs.get("shape", args[0] if args else None)
        if threading.get_ident() == thread_id and isinstance(shape, list | tuple):
            parameter_count += math.prod(shape)
            if parameter_count > max_parameter_count:
                raise _ParameterLimitExceeded(f"a weight of shape {tuple(shape)}")
        return add_weight(layer, *args, **kwargs)

    with _add_weight_lock:
        add_weight = keras.layers.Layer.add_weight
        keras.layers.Layer.add_weight = add_counted_weight
        try:
            yield
        finally:
            keras.layers.Layer.add_weight = add_weight
