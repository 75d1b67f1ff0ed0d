"""Creates the initial model of a run."""

import itertools
from collections.abc import Iterable
from typing import Any

import keras

from tf_nlm import text, zoo
from tf_nlm.data.examples import iterate_texts
from tf_nlm.layers.skip_initialization import skip_initialization
from tf_nlm.layers.weight_names import get_named_weights
from tf_nlm.models import Network
from tf_nlm.models.registry import deserialize_network, serialize_network
from tf_nlm.tasks import Embedder, LabelingTask, NetworkTask, Seq2Seq, TextTask
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.registry import deserialize_task, find_task_class, serialize_task
from tf_nlm.training.recipe import DataConfig, Recipe, flatten_dict, unflatten_dict
from tf_nlm.training.splits import DataSplits
from tf_nlm.training.task_adapters import TaskAdapter, create_adapter
from tf_nlm.vectors import WordVectors
from tf_nlm.zoo.weights import assign_weights, get_weight_values


def create_model_adapter(recipe: Recipe, splits: DataSplits, nfc: bool = True) -> TaskAdapter:
    """Creates the initial model and its adapter. `nfc` applies to newly trained tokenizers."""
    keras.utils.set_random_seed(recipe.training.seed)
    task_class = find_task_class(recipe.task["name"])
    examples = itertools.chain(splits.train, splits.valid)
    task = recipe.task | task_class.infer_options(recipe.task, examples)
    if issubclass(task_class, FusedLossMixin):
        task["gradient"] = recipe.training.gradient
    if recipe.init:
        return create_adapter(_load_initial_model(recipe, task), recipe.training, splits)
    if recipe.training.encoder_from:
        model = _create_from_encoder(recipe, task, splits, nfc)
    else:
        network = deserialize_network(recipe.network)
        if network.modality == "image":
            raise ValueError("an encoder of images is not trained here, so it needs encoder_from")
        tokenizers = {
            name: _train_tokenizer(recipe.data, texts, nfc)
            for name, texts in task_class.get_tokenizer_texts(network, splits.train).items()
        }
        model = deserialize_task(task, network, **tokenizers)
    adapter = create_adapter(model, recipe.training, splits)
    adapter.adapt_model()
    if limit := recipe.training.initial_range:
        for matrix in (x for x in model.network.trainable_weights if len(x.shape) == 2):
            matrix.assign(keras.random.uniform(matrix.shape, -limit, limit))
    return adapter


def _create_from_encoder(
    recipe: Recipe, task: dict[str, Any], splits: DataSplits, nfc: bool
) -> NetworkTask:
    """Loads `encoder_from`. The recipe's encoder options apply only if the class is the same."""
    name = recipe.training.encoder_from
    if not issubclass(find_task_class(task["name"]), Seq2Seq):
        raise ValueError("encoder_from is for a Seq2Seq; any other task starts from --init")
    pretrained = zoo.load(name)
    if isinstance(pretrained, WordVectors):
        pretrained = Embedder.from_vectors(pretrained)
    source_network = pretrained if isinstance(pretrained, Network) else pretrained.network
    if source_network.parts or not source_network.has_hidden_states:
        raise ValueError(f"the {type(source_network).__name__} of {name} cannot be an encoder")
    encoder_config = serialize_network(source_network)
    overrides = recipe.network.get("encoder", {})
    if overrides.get("name", encoder_config["name"]) == encoder_config["name"]:
        encoder_config |= overrides
    network = deserialize_network(
        recipe.network | {"encoder": encoder_config, "shared_embedding": False}
    )
    tokenizers = {"tokenizer": _train_tokenizer(recipe.data, iterate_texts(splits.train), nfc)}
    if source_network.modality == "text":
        tokenizers["source_tokenizer"] = pretrained.tokenizer
    model = deserialize_task(task, network, **tokenizers)
    assign_weights(
        get_named_weights(network.encoder),
        get_weight_values(get_named_weights(source_network)),
        name,
    )
    return model


def _load_initial_model(recipe: Recipe, task: dict[str, Any]) -> NetworkTask:
    """Loads `recipe.init`. `recipe.network` holds only overrides, such as a dropout rate."""
    initial_model = zoo.load(recipe.init)
    if isinstance(initial_model, WordVectors):
        initial_model = Embedder.from_vectors(initial_model)
    if isinstance(initial_model, Network):
        raise ValueError(
            f"{recipe.init} is an encoder alone: give it as --encoder-from, not --init"
        )
    if not initial_model.network.has_hidden_states:
        raise ValueError("an n-gram model cannot be fine-tuned; estimate a new one without --init")
    initial_task = serialize_task(initial_model)
    task_class = find_task_class(task["name"])
    is_labeling = issubclass(task_class, LabelingTask)
    keeps_head = initial_task["name"] == task["name"]
    if keeps_head and is_labeling:
        keeps_head = initial_model.supports_labels(task.get("labels", []))
    if not keeps_head and not (is_labeling and isinstance(initial_model, TextTask)):
        message = f"the recipe is for a {task['name']}, and {recipe.init} holds the task "
        message += initial_task["name"]
        if issubclass(task_class, Seq2Seq):
            message += "; to start the encoder from it, use --encoder-from"
        raise ValueError(message)
    if not keeps_head and not recipe.network:
        return deserialize_task(task, initial_model)
    if keeps_head:
        initial_task |= {key: task[key] for key in task.keys() - {"labels", "recurrent_width"}}
    with skip_initialization():
        options = flatten_dict(serialize_network(initial_model.network))
        options |= flatten_dict(recipe.network)
        network = deserialize_network(unflatten_dict(options))
        model = deserialize_task(initial_task, network, **initial_model.get_tokenizers())
    weights = model.get_stored_weights()
    values = get_weight_values(initial_model.get_stored_weights())
    # The next-sentence head is the only part that a recipe may add or drop.
    optional_names = {
        x for x in weights.keys() ^ values.keys() if x.startswith("task.next_sentence.")
    }
    weights, values = ({k: x[k] for k in x.keys() - optional_names} for x in (weights, values))
    assign_weights(weights, values, recipe.init)
    network.is_pretrained = True
    return model if keeps_head else deserialize_task(task, model)


def _train_tokenizer(config: DataConfig, texts: Iterable[str], nfc: bool) -> text.Tokenizer:
    if config.tokenizer == "bpe":
        return text.BytePairTokenizer.train(texts, config.vocabulary_size, nfc=nfc)
    if config.tokenizer == "wordpiece":
        return text.WordPieceTokenizer.train(
            texts, config.vocabulary_size, config.lower_case, nfc=nfc
        )
    tokenizer_class = (
        text.SpellingTokenizer if config.tokenizer == "spelling" else text.WordTokenizer
    )
    return tokenizer_class.train(
        texts, config.vocabulary_size, config.conventions, config.min_count, nfc=nfc
    )
