"""Maps the weights of an external checkpoint, and validates its options."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from numpy.typing import NDArray

from tf_nlm.layers.weight_names import get_named_weights
from tf_nlm.tasks import NetworkTask
from tf_nlm.zoo.weights import Arrays, assign_weights

Model = TypeVar("Model", bound=Any)


class WeightMapper:
    """Moves arrays from `unused_weights`, by source name, to `mapped_weights`, by target name."""

    def __init__(self, origin: object, arrays: Arrays) -> None:
        self.origin = origin
        self.unused_weights = dict(arrays)
        self.mapped_weights: dict[str, NDArray[Any]] = {}

    def pop_weight(self, name: str) -> NDArray[Any]:
        if name not in self.unused_weights:
            raise ValueError(f"{self.origin} lacks the weight {name}")
        return self.unused_weights.pop(name)

    def map_weight(self, source_name: str, target_name: str) -> None:
        self.mapped_weights[target_name] = self.pop_weight(source_name)

    def discard(self, pattern: str) -> None:
        """Drops the arrays whose names match `pattern`, such as buffers."""
        self.unused_weights = {
            name: x for name, x in self.unused_weights.items() if not re.fullmatch(pattern, name)
        }

    def load_into(self, model: Model) -> Model:
        """Assigns every weight of `model`, which is a task or any other Keras model or layer."""
        if self.unused_weights:
            raise ValueError(f"{self.origin} has an unexpected weight: {min(self.unused_weights)}")
        if isinstance(model, NetworkTask):
            variables, network = model.get_stored_weights(), model.network
        else:
            variables, network = get_named_weights(model), model
        assign_weights(variables, self.mapped_weights, self.origin)
        network.is_pretrained = True
        return model


def check_supported_options(origin: object, options: Mapping[str, Any], **supported: Any) -> None:
    """Raises `ValueError` if an option is set and differs from its `supported` value or values."""
    for name, values in supported.items():
        values = values if isinstance(values, tuple) else (values,)
        if options.get(name) is not None and options[name] not in values:
            raise ValueError(
                f"{origin} sets {name} to {options[name]!r:.80}, which is not supported"
            )
