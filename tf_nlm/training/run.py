"""The entry point of training. The recipe and `out` are checked before TensorFlow is imported."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import tf_nlm
from tf_nlm.common.atomic_files import to_local_path
from tf_nlm.training.cluster import Cluster
from tf_nlm.training.recipe import Recipe, flatten_dict, load_recipe, unflatten_dict
from tf_nlm.zoo.loading import compute_fingerprint
from tf_nlm.zoo.manifest import VECTORS, Manifest
from tf_nlm.zoo.registry import Location

if TYPE_CHECKING:
    from tf_nlm.training.checkpoint import Checkpoint
    from tf_nlm.training.splits import DataSplits

VOCABULARY_KEYS = ("tokenizer", "conventions", "lower_case", "vocabulary_size", "min_count")
CHECKPOINT_MISMATCH_MESSAGE = (
    "the workers find different checkpoints; their output directory must be on a shared disk"
)


def train(
    recipe: Recipe | Location,
    out: Location,
    *,
    train: Iterable[Any] | None = None,
    valid: Iterable[Any] | None = None,
    init: Location | None = None,
    overrides: Mapping[str, Any] | None = None,
    save_every: float | None = None,
    replicas: int = 1,
    quiet: bool = False,
) -> Manifest:
    """Runs a recipe and writes the best epoch to `out`. Repeating the call resumes the run.

    Args:
        recipe: A zoo entry's name, a model directory, a `.toml` file or a `Recipe`.
        out: The output directory, as a path or `file://` URI. It must be empty or hold this same
            run, and is locked until the run ends.
        train: Your own data, in place of the recipe's: `tf_nlm.data.read_lines` of a file, or a
            list of lines, of (text, label), of (words, tags) or of (source, target).
        valid: Validation data in the same form, which selects the best epoch. By default, 5% of
            `train`.
        init: A model to fine-tune. It keeps its network and vocabulary, and its head if that fits.
        overrides: Recipe values by key, such as `{"epochs": 3, "network.width": 128}`.
        save_every: Seconds between checkpoints, which go to `OUT/training.checkpoint`. By default
            a minute, or more for a model that is slow to write.
        replicas: The number of local GPUs that each batch is split across. If `TF_CONFIG` describes
            a cluster, batches are split across its workers, and each must make this same call.
        quiet: Whether to suppress the progress output on standard error.

    Returns:
        The manifest of the finished model.

    Raises:
        ValueError: If the recipe or the data is invalid, or training diverges.
        FileExistsError: If `out` holds another model or other files.
        BlockingIOError: If another run or a save is writing to `out`.
    """
    from tf_nlm.training.output import open_checkpoint, open_output, read_finished_manifest

    if train is None and valid is not None:
        raise ValueError("validation text was given without training text")
    cluster = Cluster(replicas)
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    recipe = _resolve_recipe(recipe, train is not None, init, overrides or {})
    if recipe.task["name"] == VECTORS:
        from tf_nlm.training.vectors import train_vectors

        if cluster.size > 1 or replicas > 1:
            raise ValueError("word vectors train on the threads of one machine")
        return train_vectors(recipe, to_local_path(out), train, valid, quiet)
    with open_output(to_local_path(out), cluster.is_chief) as output:
        # This imports TensorFlow, for which an error about the directory should not wait.
        from tf_nlm.training.splits import DataSplits

        if train is None:
            splits = DataSplits.from_dataset(recipe)
        else:
            splits = DataSplits.from_examples(recipe, train, valid)
        initial_model = recipe.init or recipe.training.encoder_from
        inputs = [
            recipe.get_settings(),
            splits.compute_digest(),
            initial_model and compute_fingerprint(initial_model),
        ]
        checkpoint = open_checkpoint(output, inputs)
        if manifest := read_finished_manifest(checkpoint):
            return manifest
        with cluster.enter_scope():
            _run_training(recipe, splits, checkpoint, cluster, save_every, quiet)
        return Manifest.read(output.path)


def _run_training(
    recipe: Recipe,
    splits: "DataSplits",
    checkpoint: "Checkpoint",
    cluster: Cluster,
    save_every: float | None,
    quiet: bool,
) -> None:
    from tf_nlm.training.artifacts import write_finished, write_unfinished
    from tf_nlm.training.model_factory import create_model_adapter
    from tf_nlm.training.trainer import Trainer

    cluster.assert_equal_on_workers(
        [int(checkpoint.fingerprint[:15], 16)], "the workers differ in recipe or text"
    )
    adapter = create_model_adapter(recipe, splits, checkpoint.nfc)
    trainer_state = None
    if cluster.is_chief and not quiet:
        print(splits.describe(), file=sys.stderr, flush=True)
    if adapter.model.trainable_weights:  # An n-gram model is already estimated from counts.
        trainer = Trainer(adapter, checkpoint, save_every, quiet, cluster.is_chief)
        trainer_state = trainer.progress
        cluster.assert_equal_on_workers([trainer_state.step], CHECKPOINT_MISMATCH_MESSAGE)
        trainer.run(on_best=lambda: write_unfinished(adapter, recipe, trainer.progress, checkpoint))
    if cluster.is_chief:
        evaluation_splits = {"valid": splits.valid}
        if splits.name:
            evaluation_splits["test"] = tf_nlm.data.load(splits.name, "test")
        write_finished(adapter, recipe, trainer_state, checkpoint, evaluation_splits)
        checkpoint.remove()
    # A barrier: the chief would treat another worker's early exit as a failure.
    cluster.assert_equal_on_workers([0], "")


def _resolve_recipe(
    recipe: Recipe, has_user_data: bool, init: Location | None, overrides: Mapping[str, Any]
) -> Recipe:
    """Returns `recipe` with its `own_text` and `fine_tuning` values and `overrides` applied."""
    if has_user_data:
        data_overrides = {"data.name": "", "data.most_examples": 0}
        if recipe.data.conventions != "characters":  # The others are dataset-specific.
            data_overrides["data.conventions"] = "natural"
        recipe = recipe.with_overrides({**data_overrides, **recipe.own_text})
        recipe = dataclasses.replace(recipe, description="Trained on your own text.", own_text={})
    if init is not None:
        recipe = dataclasses.replace(
            recipe.with_overrides(recipe.fine_tuning),
            init=str(to_local_path(init).absolute() if isinstance(init, os.PathLike) else init),
            description="Fine-tuned from another model, whose vocabulary it keeps.",
        )
    resolved = recipe.with_overrides(overrides)
    if not recipe.init:
        return resolved
    if any(getattr(resolved.data, key) != getattr(recipe.data, key) for key in VOCABULARY_KEYS):
        raise ValueError(
            "fine-tuning keeps the model's vocabulary, so its data values cannot be changed"
        )
    overridden_keys = {key.removeprefix("network.") for key in overrides}
    network = {
        k: x
        for k, x in flatten_dict(resolved.network).items()
        if k in overridden_keys or init is None
    }
    return dataclasses.replace(resolved, network=unflatten_dict(network))
