"""Runs a recipe for word vectors, with a checkpoint after each epoch."""

import dataclasses
import inspect
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.data.datasets import registry as datasets
from tf_nlm.training.checkpoint import Checkpoint, TrainerState
from tf_nlm.training.output import open_checkpoint, open_output, read_finished_manifest
from tf_nlm.training.recipe import DataConfig, Recipe, TrainingConfig
from tf_nlm.vectors import WordVectors, glove, trainer_base, word2vec
from tf_nlm.vectors.corpus import EncodedCorpus
from tf_nlm.zoo.manifest import CARD, FINISHED, RECIPE, Manifest
from tf_nlm.zoo.registry import is_vector_file
from tf_nlm.zoo.saving import write_model_directory
from tf_nlm.zoo.weights import Arrays, dequantize_weights, quantize_weights

TRAINERS: dict[str, Callable[..., WordVectors]] = {"word2vec": word2vec, "glove": glove}
RUN_ARGUMENTS = ("corpus", "checkpoint", "quiet")
FORWARDED_KEYS = ("epochs", "learning_rate", "seed", "conventions", "min_count", "vocabulary_size")


class VectorCheckpoint:
    """Adapts a `Checkpoint` to the trainers of `tf_nlm.vectors`. Its steps are epochs."""

    def __init__(self, checkpoint: Checkpoint, epochs: int, quiet: bool) -> None:
        self._checkpoint = checkpoint
        self._epochs = epochs
        self._quiet = quiet
        self._start_time = time.monotonic()

    @property
    def seconds(self) -> float:
        """The training time so far, including that before an interruption."""
        return time.monotonic() - self._start_time

    def load_epoch(self) -> tuple[int, Arrays]:
        path = self._checkpoint.path
        if not path.exists():
            return 0, {}
        trainer_state, arrays = self._checkpoint.read()
        self._start_time -= trainer_state.seconds
        if not self._quiet:
            message = f"resuming from {path} after epoch {trainer_state.step} of {self._epochs}"
            print(message, file=sys.stderr, flush=True)
        return trainer_state.step, arrays

    def save_epoch(self, epoch_count: int, arrays: Arrays) -> None:
        self._checkpoint.write(arrays, TrainerState(step=epoch_count, seconds=self.seconds))


def train_vectors(
    recipe: Recipe, output_directory: Path, lines: Iterable[Any] | None, valid: object, quiet: bool
) -> Manifest:
    """Trains word vectors. `[network]` holds the trainer's name and its specific arguments."""
    if valid is not None or recipe.init:
        raise ValueError("word vectors start from nothing, and need no validation text")
    trainer, options = _resolve_trainer(recipe)
    max_words = recipe.task.get("most_words", 0)
    if type(max_words) is not int or max_words < 0:
        raise ValueError(f"most_words must be a positive integer, or 0 for all, not {max_words!r}")
    if is_vector_file(output_directory):
        raise ValueError(
            "a run writes a directory, from which `tf-nlm export` can then write "
            f"{output_directory}"
        )
    if lines is None and not recipe.data.name:
        raise ValueError("the recipe names no data set, so it needs text to train on")
    with open_output(output_directory) as output:
        benchmarks = {}
        if lines is None:
            benchmarks = {name: datasets.load(name, "test") for name in datasets.WORD_BENCHMARKS}
            lines = datasets.load(recipe.data.name, "train")
        data = recipe.data
        corpus = EncodedCorpus(lines, data.conventions, data.min_count, data.vocabulary_size)
        checkpoint = open_checkpoint(output, [recipe.get_settings(), corpus.compute_digest()])
        if manifest := read_finished_manifest(checkpoint):
            return manifest
        epoch_checkpoint = VectorCheckpoint(checkpoint, recipe.training.epochs, quiet)
        vectors = trainer(corpus, quiet=quiet, checkpoint=epoch_checkpoint, **options)
        _write_vectors(vectors, recipe, checkpoint, benchmarks, epoch_checkpoint.seconds)
        checkpoint.remove()
        return Manifest.read(output.path)


def _write_vectors(
    vectors: WordVectors,
    recipe: Recipe,
    checkpoint: Checkpoint,
    benchmarks: dict[str, Path],
    seconds: float,
) -> None:
    max_words = recipe.task.get("most_words", 0)
    stored: Any = {"vectors": vectors.vectors[: max_words or None]}
    stored = quantize_weights(stored) if recipe.training.precision == "compact" else stored
    vectors = WordVectors(
        vectors.words[: max_words or None], dequantize_weights(stored)["vectors"], copy=False
    )
    card = f"# Model card\n\n{len(vectors):,} word vectors of width {vectors.width}, "
    write_model_directory(
        vectors,
        stored,
        checkpoint.output,
        overwrite=False,
        documents={RECIPE: recipe.to_toml(), CARD: f"{card}trained by `{RECIPE}`.\n"},
        task=recipe.task,
        network=recipe.network,
        description=recipe.description,
        scores={
            name: _evaluate_benchmark(vectors, name, path) for name, path in benchmarks.items()
        },
        training={
            FINISHED: checkpoint.fingerprint,
            "epochs": recipe.training.epochs,
            "minutes": round(seconds / 60, 1),
        },
    )


def _resolve_trainer(recipe: Recipe) -> tuple[Callable[..., WordVectors], dict[str, Any]]:
    network_options = dict(recipe.network)
    name = str(network_options.pop("name"))
    if name not in TRAINERS:
        raise create_unknown_name_error("way to train word vectors", name, TRAINERS)
    parameters = inspect.signature(TRAINERS[name]).parameters
    known_keys = parameters.keys() - {*RUN_ARGUMENTS, *FORWARDED_KEYS}
    for key in network_options.keys() - known_keys:
        raise create_unknown_name_error(f"option of {name}", key, known_keys)
    for key in recipe.task.keys() - {"name", "most_words"}:
        raise create_unknown_name_error("option of word vectors", key, ["most_words"])
    values = dataclasses.asdict(recipe.training) | dataclasses.asdict(recipe.data)
    defaults = dataclasses.asdict(TrainingConfig()) | dataclasses.asdict(DataConfig())
    for key in sorted(values.keys() - {"name", "precision", *FORWARDED_KEYS}):
        if values[key] != defaults[key]:
            raise ValueError(f"{key} does not apply to word vectors")
    options = network_options | {key: values[key] for key in FORWARDED_KEYS}
    if not options["learning_rate"]:
        del options["learning_rate"]
    # The trainer checks these too, but only after the corpus is read.
    trainer_base.check_limits(
        **{key: x for key, x in options.items() if key in trainer_base.LIMITS}
    )
    return TRAINERS[name], options


def _evaluate_benchmark(vectors: WordVectors, name: str, path: Path) -> dict[str, Any]:
    evaluate = vectors.evaluate_analogies if name == "analogies" else vectors.evaluate_similarity
    return {key: x for key, x in dataclasses.asdict(evaluate(path)).items() if key != "sections"}
