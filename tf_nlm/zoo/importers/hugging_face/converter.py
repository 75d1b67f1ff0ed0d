"""The base classes of converters, and the conversions that their weight tables refer to."""

import abc
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tf_nlm import tasks
from tf_nlm.models.size_limits import Shapes, enforce_stored_sizes
from tf_nlm.text import Tokenizer
from tf_nlm.zoo.importers import sentence_transformers
from tf_nlm.zoo.importers.hub import CONFIG
from tf_nlm.zoo.importers.tokenizers import read_max_length
from tf_nlm.zoo.importers.weight_mapper import WeightMapper, check_supported_options
from tf_nlm.zoo.weights import ArrayFile

Options = dict[str, Any]
WeightTable = list[tuple[Callable[[WeightMapper, str, str], None], str, str]]
"""Rows of (conversion, source name, target name). `{i}` is the index of a block."""

ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


class Converter(abc.ABC):
    """Converts the checkpoint in `directory`, which error messages call `origin`."""

    model_type_suffix = ""  # A regular expression for what may follow the `model_type`.
    weight_prefix = ""  # Removed from the source names.

    def __init__(self, directory: Path, config: Options, origin: object) -> None:
        self.directory, self.config, self.origin = directory, config, origin

    def check_settings(self) -> None:  # noqa: B027
        """Raises `ValueError` for an unsupported setting, without reading the weights."""

    @abc.abstractmethod
    def read_model(self) -> Any:
        """Returns the model with the checkpoint's weights."""

    def open_weights(self) -> list[ArrayFile]:
        paths = [*self.directory.glob("model.safetensors")]
        paths = paths or sorted(self.directory.glob("model-*-of-*.safetensors"))
        if not paths:
            raise FileNotFoundError(
                f"{self.origin} has no model.safetensors; other formats can run code"
            )
        return list(map(ArrayFile, paths))

    def read_weights(self, files: list[ArrayFile]) -> WeightMapper:
        arrays = {self.standardize_name(k): x for f in files for k, x in f.read_arrays().items()}
        return WeightMapper(self.origin, arrays)

    def standardize_name(self, name: str) -> str:
        name = name.removeprefix(self.weight_prefix)
        return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))


class TextConverter(Converter):
    """Converts a Transformer with its tokenizer and its head."""

    heads: ClassVar[dict[str, Any]]  # Task classes by architecture; the first is the default.
    supported_options: ClassVar[Options] = {}
    embedding_name: str
    default_vocabulary_size: int

    def __init__(self, directory: Path, config: Options, origin: object) -> None:
        super().__init__(directory, config, origin)
        config["architectures"] = (config.get("architectures") or list(self.heads))[0]
        check_supported_options(
            origin,
            config,
            architectures=tuple(self.heads),
            activation_function=tuple(ACTIVATIONS),
            hidden_act=tuple(ACTIVATIONS),
            add_cross_attention=False,
            auto_map={},
            position_embedding_type="absolute",
            problem_type=("single_label_classification", "regression"),
            pruned_heads={},
            quantization_config={},
            scale_attn_by_inverse_layer_idx=False,
            scale_attn_weights=True,
            **self.supported_options,
        )
        self.task_class = self.heads[config["architectures"]]
        self.is_labeling = issubclass(self.task_class, tasks.LabelingTask)
        self.has_modules = (directory / sentence_transformers.MODULES).exists()

    @abc.abstractmethod
    def convert_config(self, shapes: Shapes) -> Options:
        """Returns the arguments of the network."""

    @abc.abstractmethod
    def read_tokenizer(self, vocabulary_size: int | None) -> Tokenizer:
        """Returns the tokenizer, padded to `vocabulary_size` tokens."""

    @abc.abstractmethod
    def create_network(self, options: Options, mapper: WeightMapper) -> Any:
        """Returns the network, and maps its weights."""

    def check_settings(self) -> None:
        self.read_task_options(self.read_tokenizer(None))

    def read_model(self) -> Any:
        files = self.open_weights()
        shapes = {self.standardize_name(k): x for file in files for k, x in file.shapes.items()}
        options, name = self.convert_config(shapes), self.embedding_name
        vocabulary_size = self.config.get("vocab_size", self.default_vocabulary_size)
        if name not in shapes:
            raise ValueError(f"{self.origin} lacks the weight {name}")
        if shapes[name] != (vocabulary_size, options["width"]):
            raise ValueError(
                f"{self.origin} does not fit the network: {name} is {shapes[name]}, but {CONFIG} "
                f"sets vocab_size to {vocabulary_size} and the hidden size to {options['width']}"
            )
        with enforce_stored_sizes(options, shapes, self.origin):
            tokenizer = self.read_tokenizer(vocabulary_size)
            task_options, mapper = self.read_task_options(tokenizer), self.read_weights(files)
            network = self.create_network(options, mapper)
            model = self.create_task(network, tokenizer, mapper, task_options)
        if not isinstance(model, tasks.LanguageModel):  # No tokenizer limit applies to generation.
            model.max_length = int(min(self._read_max_length(), options["max_length"]))
        return mapper.load_into(model)

    def read_task_options(self, tokenizer: Tokenizer) -> Options:
        """Returns the task's arguments that do not depend on the weights."""
        if self.is_labeling:
            sentence_transformers.check_labeling_modules(self.directory, self.origin)
            # A checkpoint does not store its tagging scheme, so each word gets its argmax tag.
            return {"strict": False} if self.task_class is tasks.Tagger else {}
        if self.has_modules:
            return sentence_transformers.read_embedder_options(self.directory, self.origin)
        return {}

    def create_task(
        self, network: Any, tokenizer: Any, mapper: WeightMapper, options: Options
    ) -> Any:
        """Returns the task, and maps the weights of its head."""
        if not self.is_labeling:
            task_class = tasks.Embedder if self.has_modules else self.task_class
            return task_class(network, tokenizer, **options)
        if "score.weight" in mapper.unused_weights:  # A decoder's classifier, which has no bias.
            mapper.unused_weights["classifier.weight"] = weight = mapper.pop_weight("score.weight")
            mapper.unused_weights["classifier.bias"] = np.zeros(len(weight))
        map_linear(mapper, "classifier", "task.head")
        label_count = len(mapper.mapped_weights["task.head.bias"])
        if self.config.get("problem_type") == "regression" and label_count > 1:
            raise ValueError(
                f"{self.origin} sets problem_type to 'regression', which is not supported"
            )
        names = self.config.get("id2label", {})
        labels = [names.get(str(i), f"LABEL_{i}") for i in range(label_count)]
        return self.task_class(network, labels, tokenizer, **options)

    def _read_max_length(self) -> float:
        limit = sentence_transformers.read_settings(self.directory).get("max_seq_length")
        limit = limit or read_max_length(self.directory) or math.inf
        if limit < 1:
            raise ValueError(
                f"{self.origin}: model_max_length or max_seq_length must be positive: {limit}"
            )
        return limit


def map_table(mapper: WeightMapper, table: WeightTable, block_count: int = 1) -> None:
    for index in range(block_count):
        for convert, source_name, target_name in table:
            convert(mapper, source_name.format(i=index), target_name.format(i=index))


def map_linear(mapper: WeightMapper, source_name: str, target_name: str) -> None:
    """Transposes PyTorch's matrices, and concatenates source layers that are joined by `+`."""
    for source_suffix, target_suffix in (("weight", "kernel"), ("bias", "bias")):
        arrays = [mapper.pop_weight(f"{name}.{source_suffix}") for name in source_name.split("+")]
        mapper.mapped_weights[f"{target_name}.{target_suffix}"] = np.concatenate(arrays).T


def map_norm(mapper: WeightMapper, source_name: str, target_name: str) -> None:
    mapper.map_weight(f"{source_name}.weight", f"{target_name}.gamma")
    mapper.map_weight(f"{source_name}.bias", f"{target_name}.beta")


def check_tied(mapper: WeightMapper, source_name: str, target_name: str) -> None:
    """Consumes the duplicate of a tied weight, which some files store."""
    if source_name in mapper.unused_weights and not np.array_equal(
        mapper.pop_weight(source_name), mapper.mapped_weights[target_name]
    ):
        raise ValueError(f"{mapper.origin} ties {source_name} to another weight, but they differ")
