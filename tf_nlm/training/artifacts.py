"""Writes a run's model directory: the weights with their scores, the recipe and a model card."""

import dataclasses
import os
import platform
from collections.abc import Iterable, Mapping
from typing import Any

from tf_nlm.models.registry import serialize_network
from tf_nlm.ops.dispatch import has_gpu
from tf_nlm.tasks import NetworkTask
from tf_nlm.training.checkpoint import Checkpoint, TrainerState
from tf_nlm.training.recipe import Recipe
from tf_nlm.training.task_adapters import TaskAdapter
from tf_nlm.zoo.importers import hub
from tf_nlm.zoo.manifest import CARD, ENCODER, FINISHED, RECIPE, UNFINISHED, format_score
from tf_nlm.zoo.output_directory import OutputDirectory
from tf_nlm.zoo.saving import write_model_directory
from tf_nlm.zoo.weights import (
    Arrays,
    assign_weights,
    dequantize_weights,
    get_weight_values,
    quantize_weights,
)


def write_unfinished(
    adapter: TaskAdapter, recipe: Recipe, trainer_state: TrainerState, checkpoint: Checkpoint
) -> None:
    """Writes the best epoch so far, so that a running or abandoned run has a usable model."""
    metadata = {UNFINISHED: checkpoint.fingerprint, **_create_metadata(adapter, trainer_state)}
    _write_model(adapter, trainer_state.best, recipe, checkpoint.output, {}, metadata)


def write_finished(
    adapter: TaskAdapter,
    recipe: Recipe,
    trainer_state: TrainerState | None,
    checkpoint: Checkpoint,
    splits: Mapping[str, Iterable[Any]],
) -> None:
    """Scores the weights as stored, and writes them. An n-gram model has no `trainer_state`."""
    variables = adapter.model.get_stored_weights()
    best_weights = get_weight_values(variables) if trainer_state is None else trainer_state.best
    metadata: dict[str, Any] = {FINISHED: checkpoint.fingerprint}
    if trainer_state is not None:
        metadata |= _create_metadata(adapter, trainer_state)
    stored_weights, encoder_from = best_weights, ""
    if trainer_state is not None and recipe.training.precision == "compact":
        # An image encoder is large and identical to its Hub checkpoint, so it is not stored.
        is_imported = recipe.training.encoder_from.startswith(hub.URI_PREFIX) and not recipe.init
        if is_imported and adapter.model.network.modality == "image":
            encoder_from = recipe.training.encoder_from
            stored_weights = {
                name: x for name, x in best_weights.items() if not name.startswith(ENCODER)
            }
        stored_weights = quantize_weights(stored_weights)
    assign_weights(
        variables, {**best_weights, **dequantize_weights(stored_weights)}, "the best epoch"
    )
    scores = {name: adapter.measure_split(examples) for name, examples in splits.items()}
    _write_model(adapter, stored_weights, recipe, checkpoint.output, scores, metadata, encoder_from)


def _create_metadata(adapter: TaskAdapter, trainer_state: TrainerState) -> dict[str, Any]:
    history = trainer_state.valid_scores
    return {
        "best_epoch": adapter.monitor.find_best_index(history) + 1,
        f"valid_{adapter.monitor.history_key}": [float(format_score(score)) for score in history],
        "minutes": round(trainer_state.seconds / 60, 1),
        "hardware": "a GPU" if has_gpu() else f"{os.cpu_count()} {platform.machine()} cores",
    }


def _write_model(
    adapter: TaskAdapter,
    weights: Arrays,
    recipe: Recipe,
    output: OutputDirectory,
    scores: dict[str, dict[str, Any]],
    metadata: dict[str, Any],
    encoder_from: str = "",
) -> None:
    if recipe.init:  # Lets the stored recipe also train this network from scratch.
        recipe = dataclasses.replace(
            recipe, init="", network=serialize_network(adapter.model.network)
        )
        if tokenizer := adapter.model.get_tokenizers().get("tokenizer"):
            recipe = recipe.with_overrides({"data.tokenizer": tokenizer.kind})
    write_model_directory(
        adapter.model,
        weights,
        output,
        overwrite=True,
        documents={
            RECIPE: recipe.to_toml(),
            CARD: _format_model_card(adapter, recipe, scores, metadata),
        },
        description=recipe.description,
        scores=scores,
        training=metadata,
        encoder_from=encoder_from,
    )


def _format_model_card(
    adapter: TaskAdapter,
    recipe: Recipe,
    scores: dict[str, dict[str, Any]],
    metadata: dict[str, Any],
) -> str:
    model: NetworkTask = adapter.model
    tokens = f" and {model.tokenizer.vocabulary_size:,} tokens" if model.get_tokenizers() else ""
    lines = [
        "# Model card",
        "",
        f"A `{type(model).__name__}` of {model.count_params():,} parameters{tokens}, trained by "
        f"`{RECIPE}`.",
    ]
    if "best_epoch" in metadata:
        epoch_count = len(metadata[f"valid_{adapter.monitor.history_key}"])
        lines[-1] += (
            f" These are the weights of epoch {metadata['best_epoch']}, the best on the validation "
            f"text after {epoch_count} of {recipe.training.epochs} epochs, "
            f"which took {metadata['minutes']} minutes on {metadata['hardware']}."
        )
    if scores:
        header = ["split", *scores["valid"]]
        rows = [[split, *map(format_score, score.values())] for split, score in scores.items()]
        lines += ["", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))]
    return "\n".join(lines) + "\n"
