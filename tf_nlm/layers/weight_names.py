"""Layer and weight names that are the same in every process.

Keras's automatic names (`dense_3`) depend on how many layers the process has created. These names
are attribute paths instead: `layers.0.cell.recurrent_kernel`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import keras


def get_named_layers(root: keras.layers.Layer) -> list[tuple[str, keras.layers.Layer]]:
    """Returns each layer once, with the first attribute path to it. Paths end in a dot."""
    layers_by_id: dict[int, tuple[str, keras.layers.Layer]] = {}

    def visit_value(path: str, value: Any) -> None:
        if isinstance(value, keras.layers.Layer):
            if id(value) in layers_by_id:
                return
            layers_by_id[id(value)] = (path, value)
        for name, child in _iterate_children(value):
            visit_value(f"{path}{name}.", child)

    visit_value("", root)
    return list(layers_by_id.values())


def get_named_weights(root: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Returns the weights by name. A tied weight appears once."""
    names: dict[int, str] = {}
    for path, layer in reversed(get_named_layers(root)):  # The innermost layer names a weight.
        name_counts: Counter[str] = Counter()
        for weight in layer.weights:
            if id(weight) not in names:
                name = re.sub(r"^variable_\d+$", "variable", weight.name)
                suffix = f".{name_counts[name]}" if name_counts[name] else ""
                names[id(weight)] = f"{path}{name}{suffix}"
                name_counts[name] += 1
    return {names[id(weight)]: weight for weight in root.weights}


def _iterate_children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, keras.layers.Layer):
        # On the PyTorch backend, sublayers are stored separately from a layer's other attributes.
        attributes = {**vars(value), **dict(getattr(value, "named_children", tuple)())}
        yield from ((name, child) for name, child in attributes.items() if not name.startswith("_"))
        if isinstance(value, keras.Model):
            yield "layers", value.layers
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
