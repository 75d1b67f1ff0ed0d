"""The base class of tasks with a network: training defaults, tracing and serialization."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.common.validation import check_positive
from tf_nlm.data.batches import BatchGenerator
from tf_nlm.data.examples import iterate_texts, unzip_examples
from tf_nlm.data.keras_datasets import NumpyBatches
from tf_nlm.distribute import collectives
from tf_nlm.inference.batching import BatchLimits
from tf_nlm.inference.prediction import has_row_metadata, predict_examples
from tf_nlm.layers.weight_names import get_named_weights
from tf_nlm.metrics.monitor import LOSS, Monitor
from tf_nlm.models.class_registry import import_plugins
from tf_nlm.models.network import Network
from tf_nlm.models.registry import serialize_without_build_config
from tf_nlm.ops.function_cache import FunctionCache
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.packing import Inputs
from tf_nlm.tasks.task import Task
from tf_nlm.text.registry import deserialize_tokenizers, serialize_tokenizers
from tf_nlm.text.spelling_tokenizer import SpellingTokenizer
from tf_nlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tf_nlm.training.recipe import TrainingConfig

TensorMethod = Callable[[dict[str, Tensor]], Tensor]

DEFAULT_LEARNING_RATE = 1e-3


class NetworkTask(Task):
    """The base class of the tasks that the zoo stores, `train` trains and `export` exports.

    A subclass takes a network, its tokenizers and the values of `get_task_config` as arguments, and
    is registered with `keras.saving.register_keras_serializable`. `compile` needs no loss, and
    `fit` needs no `compile`.

    Args:
        network: The backbone, a `tf_nlm.models.Network`.
        **kwargs: Passed to `keras.Model`.
    """

    example_type: ClassVar[type | None] = None
    """`str` for lines of text, a named tuple such as `Labelled`, or `None` if it has no loss."""
    monitor: ClassVar[Monitor] = LOSS
    """The validation score by which `train` selects the best epoch."""

    max_batch_size: int | None = None
    """The maximum number of inputs in a batch of inference. Each method has its own default."""
    max_batch_tokens: int | None = None
    """The maximum number of tokens in a batch of inference, padding included."""

    def __init__(self, network: Network, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.network = network
        self.function_cache = FunctionCache(self.get_trace_settings, lambda: self.variables)
        self.autocast = False

    def get_trace_settings(self) -> Hashable:
        """Returns the attributes that traced functions read, and that a user may change."""
        return ()

    def build(self, input_shape: Any) -> None:
        """Does nothing: each task creates its weights at the end of its constructor."""

    def build_from_inputs(self, inputs: Inputs) -> None:
        """Creates the weights by calling the model on the sample batch `inputs`."""
        # Otherwise `keras.Model.export` would fix the input shapes to those of this batch.
        self.build({name: (None, None, *x.shape[2:]) for name, x in inputs.items()})
        self(inputs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        # Keras would interpret a list of lists as a nested structure of inputs.
        inputs = np.asarray(inputs) if isinstance(inputs, list) else inputs
        return super().__call__(inputs, *args, **kwargs)

    @property
    def learning_rate(self) -> float:
        """The learning rate that `compile` sets for the optimizers `"adam"` and `"adamw"`.

        It depends on the network, since Keras's default is too high for a pretrained Transformer.
        """
        if self.network.is_pretrained:
            return self.network.fine_tuning_learning_rate
        return DEFAULT_LEARNING_RATE

    def compile(self, optimizer: Any = "adam", *args: Any, **kwargs: Any) -> None:
        """Configures training as in Keras. `"adam"` and `"adamw"` use `learning_rate`."""
        if isinstance(optimizer, str) and optimizer.lower() in ("adam", "adamw"):
            with collectives.get_scope(self):
                optimizer = keras.optimizers.get(optimizer)
            optimizer.learning_rate = self.learning_rate
        super().compile(optimizer, *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `keras.Model.fit` does, calling `compile` first if necessary.

        Raises:
            ValueError: If `class_weight` is passed to a task that does not support it.
        """
        if kwargs.get("class_weight"):  # Keras would treat each label row as a one-hot vector.
            raise ValueError(
                f"`class_weight` is for a Classifier or a Tagger, not a {type(self).__name__}; "
                "add sample weights to the batches instead"
            )
        if not self.compiled:
            self.compile()
        # A dataset defines its own batch order, on which the recurrent state depends.
        if hasattr(x, "element_spec") or isinstance(x, NumpyBatches):
            kwargs.setdefault("shuffle", False)
        return super().fit(x, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates as `keras.Model.evaluate` does, calling `compile` first if necessary."""
        if not self.compiled:
            self.compile()
        return super().evaluate(*args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Predicts as in Keras. A `dataset` of examples gives one row each, in input order."""
        if has_row_metadata(x):
            return predict_examples(self, x, *args, **kwargs)
        return super().predict(x, *args, **kwargs)

    def get_batch_limits(self, defaults: BatchLimits) -> BatchLimits:
        """Returns `defaults`, overridden by `max_batch_size` and `max_batch_tokens` if set."""
        max_size = defaults.max_size if self.max_batch_size is None else self.max_batch_size
        max_tokens = defaults.max_tokens if self.max_batch_tokens is None else self.max_batch_tokens
        check_positive(max_batch_size=max_size, max_batch_tokens=max_tokens)
        return BatchLimits(max_size, max_tokens)

    def run_traced(self, method: TensorMethod, inputs: Inputs) -> NDArray[Any]:
        """Calls `method` as a traced function, which is cached by `method.__name__`.

        Args:
            method: A method of this model that maps a dictionary of tensors to one tensor.
            inputs: NumPy arrays by name. Their first two axes may vary without retracing.

        Returns:
            The result as a NumPy array.
        """
        signature = [((None, None, *x.shape[2:]), x.dtype.name) for x in inputs.values()]
        traced_function = self.function_cache.get_function(
            (method.__name__, tuple(inputs)),
            functools.partial(_call_with_named_inputs, method, list(inputs)),
            signature,
            has_static_shapes=True,
        )
        return np.asarray(ops.convert_to_numpy(traced_function(*inputs.values())))

    # ---- What `train` calls ----

    @classmethod
    def stratify_examples(cls, options: Mapping[str, Any], examples: list[Any]) -> list[list[Any]]:
        """Returns the groups from each of which validation examples are held out."""
        return [examples]

    @classmethod
    def infer_options(cls, options: Mapping[str, Any], examples: Iterable[Any]) -> dict[str, Any]:
        """Returns the constructor arguments that follow from the data, such as the labels."""
        return {}

    @classmethod
    def get_tokenizer_texts(
        cls, network: Network, examples: Iterable[Any]
    ) -> dict[str, Iterable[str]]:
        """Returns the training texts of each tokenizer argument of the constructor."""
        return {"tokenizer": iterate_texts(examples)}

    def filter_examples(self, examples: Iterable[Any]) -> Iterable[Any]:
        """Returns the examples that the model can train on."""
        return examples

    def adapt_to_examples(self, examples: Iterable[Any]) -> None:
        """Initializes a new model from statistics of its training examples."""

    def create_batches(self, examples: Iterable[Any], config: "TrainingConfig") -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to the batches of one epoch.

        By default it calls `create_batch_generator` with the fields of the examples.
        """
        batches: BatchGenerator = self.create_batch_generator(
            *unzip_examples(examples), config.batch_size
        )
        return batches

    def prepare_evaluation(
        self, examples: Iterable[Any], config: "TrainingConfig"
    ) -> Iterable[Any]:
        """Returns the examples on which `train` reports its scores for a split."""
        return self.filter_examples(examples)

    def measure_examples(self, examples: Iterable[Any]) -> dict[str, Any]:
        """Returns the fields of the dataclass that `measure` returns for the examples."""
        arguments = [examples] if self.example_type is str else unzip_examples(examples)
        return dataclasses.asdict(self.measure(*arguments))

    # ---- Export ----

    def get_signatures_class(self) -> type:
        """Returns the subclass of `tf_nlm.serving.TaskSignatures` that exports this task.

        An override imports it inside the method if the task must also run without TensorFlow.

        Raises:
            ValueError: If the task declares none.
        """
        raise ValueError(
            f"{type(self).__name__} does not define get_signatures_class, so it cannot be exported"
        )

    # ---- Saving ----

    def get_task_config(self) -> dict[str, Any]:
        """Returns the JSON-serializable constructor arguments: all but network and tokenizers."""
        return {}

    def get_tokenizers(self) -> dict[str, Tokenizer]:
        """Returns the tokenizers, keyed by constructor argument name."""
        arguments = {name: getattr(self, name, None) for name in ("tokenizer", "source_tokenizer")}
        return {name: tokenizer for name, tokenizer in arguments.items() if tokenizer is not None}

    def get_stored_weights(self) -> dict[str, keras.Variable]:
        """Returns the weights by stored name. Those outside the network have the prefix `task.`."""
        return {
            name.removeprefix("network.") if name.startswith("network.") else f"task.{name}": weight
            for name, weight in get_named_weights(self).items()
        }

    def get_config(self) -> dict[str, Any]:
        """Returns the Keras config, which includes the network and the tokenizers."""
        embedding = getattr(self.network, "embedding", None)
        return {
            **self.get_base_config(),
            "frozen_embedding": embedding is not None and not embedding.trainable,
            **self.get_task_config(),
            "network": serialize_without_build_config(self.network),
            "tokenizer": serialize_tokenizers(self.get_tokenizers()),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Creates a task from the result of `get_config`, and marks its network as pretrained."""
        options = {
            key: config[key] for key in config.keys() - {"network", "tokenizer", "frozen_embedding"}
        }
        import_plugins(config["network"].get("registered_name"))
        network = keras.saving.deserialize_keras_object(config["network"])
        network.is_pretrained = True
        model = cls(network, **deserialize_tokenizers(config["tokenizer"]), **options)
        if config.get("frozen_embedding"):
            network.embedding.trainable = False
        return model

    def build_from_config(self, config: dict[str, Any]) -> None:
        """Does nothing: the constructor has already built the model."""


def bind_tokenizer(network: Network, tokenizer: Tokenizer) -> None:
    """Checks that `tokenizer` is compatible with `network`, and sets the vocabulary size."""
    if network.uses_character_ids != isinstance(tokenizer, SpellingTokenizer):
        requirement = "needs a" if network.uses_character_ids else "cannot use a"
        raise ValueError(f"this {type(network).__name__} {requirement} SpellingTokenizer")
    network.set_vocabulary_size(tokenizer.vocabulary_size)


def _call_with_named_inputs(method: TensorMethod, names: list[str], *values: Tensor) -> Tensor:
    return method(dict(zip(names, values, strict=True)))
