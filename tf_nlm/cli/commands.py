"""Commands that manage models. Each runs its cheap validation before it loads a model."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import tf_nlm
from tf_nlm.cli.inference_commands import (
    get_explicit_options,
    get_generation_options,
    load_model_with_method,
    require_method,
)
from tf_nlm.data import ReadReport, read_lines
from tf_nlm.training.recipe import create_data_config
from tf_nlm.zoo.manifest import CARD, format_score
from tf_nlm.zoo.registry import is_vector_file, resolve_model_path
from tf_nlm.zoo.saving import is_arpa_target

EXPORT_OPTIONS = ("truncation", "max_text_bytes", "max_results", "candidates")


def list_entries(options: Namespace) -> None:
    """List the zoo's entries, or its recipes."""
    names = tf_nlm.zoo.list(options.pattern, recipes=options.recipes)
    for name in names:
        if options.recipes:
            description = tf_nlm.training.load_recipe(name).description
        else:
            manifest = tf_nlm.zoo.info(name)
            description = f"{manifest.parameters / 1e6:5.1f}M  {manifest.description}"
            needs_download = (
                manifest.counted_from or manifest.imported_from or manifest.encoder_from
            )
            description += " Needs a download." if needs_download else ""
        print(f"{name:{max(map(len, names))}}  {description}")


def show_info(options: Namespace) -> None:
    """Show a model's card, or with --json its manifest."""
    manifest = tf_nlm.zoo.info(options.model)
    card_path = resolve_model_path(options.model) / CARD
    if options.json or not card_path.exists():
        print(json.dumps(dataclasses.asdict(manifest), indent=2))
    else:
        print(card_path.read_text(encoding="utf-8"), end="")


def train(options: Namespace) -> None:
    """Train or fine-tune a model. The same command resumes an interrupted run."""
    train, valid = (x and read_lines(x, options.encoding) for x in (options.train, options.valid))
    manifest = tf_nlm.training.train(
        options.recipe,
        options.out,
        train=train,
        valid=valid,
        init=options.init,
        overrides=dict(options.set),
        save_every=options.save_every,
        replicas=options.replicas,
    )
    epoch = manifest.training.get("best_epoch")
    print(f"{options.out}: epoch {epoch}" if epoch else options.out)
    for split, score in manifest.scores.items():
        print(f"{split} {_format_scores(score)}")


def evaluate(options: Namespace) -> None:
    """Measure perplexity, accuracy, F1, BLEU, error rates or word vectors' scores on a file."""
    lines, valid, train = (
        path and read_lines(path, options.encoding)
        for path in (options.files, options.valid, options.dynamic)
    )
    if (options.mix or options.cache) and not valid:
        raise ValueError("--mix and --cache need --valid, the text for fitting their weights")
    if valid and any(x.path.samefile(y.path) for x in valid.files for y in lines.files):
        raise ValueError("--valid must be a different file from FILE, or the score would be biased")
    data_config, report = create_data_config(dict(options.set)), ReadReport()
    is_adapted = options.mix or options.cache or train
    model = tf_nlm.zoo.load(options.model)
    if isinstance(model, tf_nlm.vectors.WordVectors) and not is_adapted:
        from tf_nlm.vectors.evaluation import score_file

        result = dataclasses.asdict(score_file(model, lines))
        print(json.dumps(result) if options.json else _format_scores(result))
        return
    require_method("log_probs" if is_adapted else "measure", model, options.model)

    from tf_nlm.training.reading import read_examples

    examples, valid, train = (
        x and read_examples(type(model), x, data_config, report) for x in (lines, valid, train)
    )
    report.warn(lines.path)
    result = model.measure_examples(examples)
    if is_adapted:
        adapted_model = _create_adapted_model(model, options, list(valid or []), train)
        result["adapted_perplexity"] = adapted_model.perplexity(examples)
    print(json.dumps(result) if options.json else _format_scores(result))


def _create_adapted_model(
    model: Any, options: Namespace, valid: list[str], train: Iterable[str] | None
) -> Any:
    from tf_nlm.evaluation import DynamicEvaluation, Interpolation, NeuralCache

    models: list[Any] = [DynamicEvaluation(model, train)] if train else []
    if options.cache:
        models.append(NeuralCache(model).fit(valid))
    models = models or [model]
    models += [load_model_with_method("log_probs", name) for name in options.mix]
    return Interpolation(models).fit(valid) if len(models) > 1 else models[0]


def export(options: Namespace) -> None:
    """Write a SavedModel for TF Serving, or an ARPA or vector file, and print its path."""
    generation_options = get_generation_options(options)
    model, path = tf_nlm.zoo.load(options.model), options.output_path
    is_word_vectors = isinstance(model, tf_nlm.vectors.WordVectors)
    if is_arpa_target(model, path) or (is_word_vectors and is_vector_file(path)):
        print(tf_nlm.zoo.save(model, path))
    else:
        export_options = get_explicit_options(options, *EXPORT_OPTIONS)
        version = tf_nlm.serving.export(model, path, **generation_options, **export_options)
        print(version, flush=True)
        print(f"\n{tf_nlm.serving.instructions(version)}", file=sys.stderr)


def _format_scores(score: dict[str, Any]) -> str:
    formatted = {
        name.replace("_", " "): format_score(x) for name, x in score.items() if name != "sections"
    }
    if "perplexity" not in formatted:
        return ", ".join(f"{name} {value}" for name, value in formatted.items())
    headline = "perplexity {} on {} tokens, {} unknown".format(
        *map(formatted.pop, ("perplexity", "tokens", "oov"))
    )
    return "\n".join([headline, *(f"{name} {value}" for name, value in formatted.items())])
