"""Recipes: TOML files that configure the data, task, network and training of a run."""

import dataclasses
import difflib
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.data.formats.delimited import QUOTING_MODES
from tf_nlm.data.lines import read_file
from tf_nlm.zoo.importers import hub
from tf_nlm.zoo.manifest import RECIPE, VECTORS
from tf_nlm.zoo.registry import Location, find_entries, resolve_model_path

TABLES = ("data", "training", "network", "task")
STRING_KEYS = ("description", "init")
MAX_NESTING_DEPTH = 32
_NESTING_MESSAGE = f"tables and lists are nested more than the limit of {MAX_NESTING_DEPTH} levels"
# tomllib needs memory quadratic in the number of parts of a dotted key.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING_DEPTH}}}"""
)


def _create_option(default: Any, help_text: str, low: float = 0, high: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (low, high)})


def _create_choice(help_text: str, *choices: str) -> Any:
    return field(default=choices[0], metadata={"help": help_text, "choices": choices})


@dataclass(frozen=True)
class DataConfig:
    name: str = _create_option("", "the named data set, used when no text is given")
    tokenizer: str = _create_choice(
        "a new tokenizer's type", "word", "spelling", "bpe", "wordpiece"
    )
    conventions: str = _create_choice(
        "how words are split",
        *("natural", "clitics", "any_case", "letters", "spaces", "treebank", "characters"),
    )
    lower_case: bool = _create_option(True, "for a new wordpiece tokenizer", high=1)
    vocabulary_size: int = _create_option(10_000, "the maximum size of a new vocabulary", low=3)
    min_count: int = _create_option(1, "a new vocabulary's minimum word count", low=1)
    most_examples: int = _create_option(0, "the maximum training examples, or 0 for all")
    text_column: str = _create_option("", "a name or number; for pairs, two, as in A,B")
    label_column: str = _create_option("", "the label column of a labeled file")
    word_column: str = _create_option("", "the word column of a tagged file")
    tag_column: str = _create_option("", "the tag column of a tagged file")
    sentence_column: str = _create_option("", "the sentence id column of a word-per-row table")
    tag_names: tuple[str, ...] = _create_option((), "names of integer tags, as in O,B-PER,I-PER")
    drop_labels: tuple[str, ...] = _create_option((), "skip the rows or entities with these labels")
    delimiter: str = _create_option("", "between the fields of a table: one character, or tab")
    quoting: str = _create_choice(
        "whether quotes enclose fields (csv) or are text (none)", *QUOTING_MODES
    )
    header: bool | None = _create_option(None, "whether the first row of a table names its columns")


COLUMN_KEYS = ("text_column", "label_column", "word_column", "tag_column", "sentence_column")
READER_KEYS = (*COLUMN_KEYS, "tag_names", "drop_labels", "delimiter", "quoting", "header")
"""The keys of `DataConfig` that are arguments of the file readers."""


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int = _create_option(10, "passes over the text", low=1)
    batch_size: int = _create_option(32, "rows in a batch", low=1, high=65_536)
    batch_tokens: int = _create_option(0, "a Seq2Seq batch's token limit per side, or 0 for none")
    most_joined: int = _create_option(0, "the maximum recordings to join, with gaps and noise")
    encoder_from: str = _create_option("", "a model that initializes a Seq2Seq's encoder")
    sequence_length: int = _create_option(32, "tokens in a row", low=1, high=65_536)
    gradient: str = _create_choice("the fused cross-entropy's gradient", "exact", "sampled")
    vary_windows: bool = _create_option(False, "vary window lengths by a quarter", high=1)
    optimizer: str = _create_choice(
        "Muon with AdamW, AdamW alone, or plain SGD", "muon", "adamw", "sgd"
    )
    learning_rate: float = _create_option(
        0.003, "the peak rate; 0 selects the default for fine-tuning or word vectors"
    )
    adam_rate_ratio: float = _create_option(2.0, "AdamW's learning rate divided by Muon's")
    weight_decay: float = _create_option(0.15, "on the inner matrices; without Muon, on all")
    embedding_decay: float = _create_option(0.1, "on the embeddings, with Muon")
    clip_norm: float = _create_option(0.0, "the maximum gradient norm, or 0 for no limit")
    warmup_steps: int = _create_option(50, "warmup steps, at most a tenth of the run")
    decay_fraction: float = _create_option(0.7, "the run's fraction with a decaying rate", high=1)
    epoch_decay: float = _create_option(0.0, "the decay factor per epoch; 0 is linear", high=1)
    averaged_epochs: int = _create_option(0, "average the weights of this many final epochs")
    initial_range: float = _create_option(0.0, "the uniform initializer's limit; 0 disables it")
    seed: int = _create_option(0, "the seed for initialization and sampling", high=2**31 - 1)
    precision: str = _create_choice("the stored weights' precision", "lossless", "compact")


@dataclass(frozen=True)
class Recipe:
    """The configuration of a training run.

    Attributes:
        description: A summary for the manifest.
        init: A model to fine-tune, whose network is then used, or empty.
        data: The `[data]` table.
        task: The task's `name` and its arguments.
        network: The network's `name` and its arguments.
        training: The `[training]` table.
        own_text: Overrides, keyed as for `with_overrides`, that apply on a user's data.
        fine_tuning: Overrides that apply when an initial model is given.
    """

    description: str
    init: str
    data: DataConfig
    task: dict[str, Any]
    network: dict[str, Any]
    training: TrainingConfig
    own_text: dict[str, Any]
    fine_tuning: dict[str, Any]

    def with_overrides(self, changes: Mapping[str, Any]) -> "Recipe":
        """Returns a copy with some values replaced.

        Args:
            changes: The new values by key, such as `epochs` or `network.width`.

        Raises:
            ValueError: If a key is unknown or a value is invalid.
        """
        tables = dataclasses.asdict(self)
        for key, value in changes.items():
            table, dot, name = key.partition(".")
            _check_values(key, value, key.count("."))
            known_keys = {x for owner in TABLES for x in tables[owner]}
            if not dot and key not in known_keys:
                raise _create_key_error(key, known_keys)
            if not dot or table not in TABLES:
                owners = (owner for owner in TABLES if table in tables[owner])
                table = next(owners, table if dot else "training")
                name = key
            if table not in TABLES:
                raise create_unknown_name_error("recipe table", table, TABLES)
            tables[table] = unflatten_dict(flatten_dict(tables[table]) | {name: value})
        return _create_recipe(tables)

    def get_settings(self) -> dict[str, Any]:
        """Returns the values that identify a run, without defaults, so new keys change nothing."""
        defaults = {
            "data": dataclasses.asdict(DataConfig()),
            "training": dataclasses.asdict(TrainingConfig()),
        }
        values = flatten_dict({name: dataclasses.asdict(self)[name] for name in TABLES})
        return {key: x for key, x in values.items() if x != flatten_dict(defaults).get(key)}

    def to_toml(self) -> str:
        """Returns the text of a file that `load_recipe` reads back."""
        values = flatten_dict(dataclasses.asdict(self))
        values = {key: value for key, value in values.items() if value is not None}
        values = {key: value for key, value in values.items() if value or key not in STRING_KEYS}
        return tomli_w.dumps(unflatten_dict(values))


def load_recipe(source: Location) -> Recipe:
    """Reads and validates a recipe.

    Args:
        source: A zoo entry's name, a model directory or a `.toml` file.

    Returns:
        The recipe.

    Raises:
        ValueError: If the recipe is invalid, or is in a model directory and names a local model.
    """
    path = to_local_path(source)
    is_file = path.suffix.lower() == ".toml"
    if not is_file:
        path = resolve_model_path(source, holding=RECIPE) / RECIPE
    text = "\n".join(read_file(path))
    try:
        recipe = _create_recipe(parse_toml(text))
        # Applying the overrides also validates them.
        user_recipe = recipe.with_overrides(recipe.own_text)
        variants = recipe, user_recipe, user_recipe.with_overrides(recipe.fine_tuning)
        if not is_file and source not in find_entries(RECIPE):
            _check_initial_models(
                [recipe.init, *(variant.training.encoder_from for variant in variants)]
            )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return recipe


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads`, which raises `ValueError` also for nesting past `MAX_NESTING_DEPTH`."""
    if _DEEP_KEY.search(text):
        raise ValueError(_NESTING_MESSAGE)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(_NESTING_MESSAGE) from None


def create_data_config(values: dict[str, Any]) -> DataConfig:
    """Returns the `[data]` table with these values, after validating them."""
    return DataConfig(
        **_validate_options(DataConfig, {key: _convert_value(key, x) for key, x in values.items()})
    )


def _convert_value(key: str, value: Any) -> Any:
    """Columns and labels are strings, but TOML and `--set` parse `2` and `-1` as numbers."""
    if key in COLUMN_KEYS and type(value) is int:
        return str(value)
    if key not in ("tag_names", "drop_labels"):
        return value
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(map(str, items)) if all(isinstance(x, str | int | float) for x in items) else value


def _create_key_error(key: str, known_keys: set[str]) -> ValueError:
    nearest = difflib.get_close_matches(key, sorted(known_keys), n=1)
    return ValueError(
        f"unknown recipe key {key!r}; {f'did you mean {nearest[0]!r}? ' if nearest else ''}"
        f"an argument that the recipe does not list needs its table: network.{key} or task.{key}"
    )


def _check_values(key: str, value: Any, depth: int = 0) -> None:
    """Rejects deep nesting and non-finite numbers, in any table."""
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(_NESTING_MESSAGE)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{key} must be a finite number, not {value}")
    if isinstance(value, Mapping):
        for name, item in value.items():
            _check_values(f"{key}.{name}" if key else name, item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_values(key, item, depth + 1)


def _check_initial_models(models: list[str]) -> None:
    """Stops the recipe of an untrusted model directory from loading another local path."""
    for model in models:
        if model and model not in find_entries() and not model.startswith(hub.URI_PREFIX):
            raise ValueError(
                f"it starts from the path {model}; to allow that, name this file itself"
            )


def flatten_dict(table: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested tables into dotted keys.

    >>> flatten_dict({"name": "A", "encoder": {"width": 8}})
    {'name': 'A', 'encoder.width': 8}
    """
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in flatten_dict(value).items()}
        else:
            flat[key] = value
    return flat


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_dict`."""
    root: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        table = root
        for part in path:
            if not isinstance(table := table.setdefault(part, {}), dict):
                raise ValueError(f"{key} cannot be set, since {part} is no table")
        table[name] = value
    return root


def _create_recipe(tables: dict[str, Any]) -> Recipe:
    _check_values("", tables)
    known_keys = [option.name for option in dataclasses.fields(Recipe)]
    for name, table in tables.items():
        if name not in known_keys:
            raise create_unknown_name_error("recipe table", name, known_keys)
        if name not in STRING_KEYS and not isinstance(table, dict):
            raise ValueError(f"{name} must be a table, written [{name}]")
    if "name" not in tables.get("network", {}) and not tables.get("init"):
        raise ValueError('a recipe needs a [network] table with a name, such as name = "RNN"')
    training = tables.get("training", {})
    if tables.get("task", {}).get("name") == VECTORS:
        training = {"learning_rate": 0.0, **training}  # The general default is for Muon.
    return Recipe(
        description=str(tables.get("description", "")),
        data=create_data_config(tables.get("data", {})),
        init=str(tables.get("init", "")),
        task={"name": "LanguageModel", **tables.get("task", {})},
        network=tables.get("network", {}),
        training=TrainingConfig(**_validate_options(TrainingConfig, training)),
        own_text=flatten_dict(tables.get("own_text", {})),
        fine_tuning=flatten_dict(tables.get("fine_tuning", {})),
    )


def _validate_options(
    config_class: type[DataConfig | TrainingConfig], values: dict[str, Any]
) -> dict[str, Any]:
    options = {option.name: option for option in dataclasses.fields(config_class)}
    for key, value in values.items():
        if key not in options:
            raise create_unknown_name_error("recipe key", key, options)
        value_type, constraints = type(options[key].default), options[key].metadata
        if options[key].default is None:  # An optional flag.
            value_type = type(None) if value is None else bool
        if type(value) is not value_type and (value_type, type(value)) != (float, int):
            raise ValueError(f"{key} must be of type {value_type.__name__}, not {value!r}")
        if "choices" in constraints and value not in constraints["choices"]:
            raise create_unknown_name_error(key, value, constraints["choices"])
        if value_type in (int, float):
            low, high = constraints["range"]
            if not low <= value <= high:
                raise ValueError(f"{key} must lie in {[low, high]}, not {value}")
    return values
