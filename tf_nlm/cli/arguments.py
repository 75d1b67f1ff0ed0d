"""Defines and parses the command-line arguments."""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tf_nlm
from tf_nlm.cli import commands, doctor, inference_commands
from tf_nlm.training.recipe import READER_KEYS, DataConfig, TrainingConfig, parse_toml


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = create_parser()
    options, remaining = parser.parse_known_args(arguments)
    # argparse does not consume positional texts that follow an option.
    if hasattr(options, "texts") and not any(text.startswith("-") for text in remaining):
        options.texts = [*options.texts, *remaining]
    elif remaining:
        parser.error(f"unrecognized arguments: {' '.join(remaining)}")
    return options


def create_parser() -> Parser:
    parser = Parser(prog="tf-nlm", description="Neural language models for TensorFlow.")
    parser.add_argument("--version", action="version", version=tf_nlm.__version__)
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(name: str, command: Callable[..., Any], takes_model: bool = True) -> Any:
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        if takes_model:
            subparser.add_argument(
                "model",
                metavar="MODEL",
                help="a zoo entry, a model directory, hf://owner/name, or an ARPA or vector file",
            )
        return subparser

    list_parser = add_command("list", commands.list_entries, takes_model=False)
    list_parser.add_argument("pattern", nargs="?", default="*", help="a wildcard, such as '*-ptb'")
    list_parser.add_argument("--recipes", action="store_true", help="list the training recipes")

    _add_json_option(add_command("info", commands.show_info))
    _add_training_arguments(add_command("train", commands.train, takes_model=False))

    evaluate = add_command("evaluate", commands.evaluate)
    evaluate.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="plain text, labeled or tagged examples, pairs, analogies or similarity ratings",
    )
    _add_reader_options(evaluate, READER_KEYS)
    _add_encoding_option(evaluate)
    _add_json_option(evaluate)
    _add_adaptation_options(evaluate)

    _add_input_arguments(add_command("score", inference_commands.score))

    generate = add_command("generate", inference_commands.generate)
    _add_input_arguments(generate)
    _add_generation_options(generate)

    embed = add_command("embed", inference_commands.embed)
    _add_input_arguments(embed)
    fill_mask = add_command("fill-mask", inference_commands.fill_mask)
    _add_input_arguments(fill_mask)
    _add_top_k_option(fill_mask, 5)
    classify = add_command("classify", inference_commands.classify)
    _add_input_arguments(classify)
    classify.add_argument(
        "--pairs", action="store_true", help="each input is a pair of tab-separated texts"
    )
    _add_json_option(classify)
    tag = add_command("tag", inference_commands.tag)
    _add_input_arguments(tag)

    for name, metavar in (("translate", "TEXT"), ("caption", "IMAGE"), ("transcribe", "WAV")):
        subparser = add_command(name, getattr(inference_commands, name))
        _add_input_arguments(subparser, metavar)
        _add_beam_options(subparser, "5, or for CTC 1")
        subparser.add_argument("--n-best", action="store_true", help="print all hypotheses as JSON")
    _add_input_arguments(add_command("detect", inference_commands.detect), "WAV")

    similar = add_command("similar", inference_commands.find_similar_words)
    _add_input_arguments(similar)
    _add_top_k_option(similar, 10)
    analogy = add_command("analogy", inference_commands.solve_analogy)
    for name in "ABC":
        analogy.add_argument(name.lower(), metavar=name)
    _add_top_k_option(analogy, 1)

    export = add_command("export", commands.export)
    export.add_argument(
        "output_path",
        metavar="DIR",
        help="the export base directory; or FILE.arpa; for word vectors, FILE.txt or FILE.bin",
    )
    _add_generation_options(export)
    _add_export_limits(export)

    for subparser in (embed, fill_mask, classify, tag, export):
        subparser.add_argument(
            "--truncation",
            action="store_true",
            default=None,
            help="truncate a text to the model's context length (default: use sliding windows)",
        )

    add_command("doctor", doctor.run_diagnostics, takes_model=False)
    return parser


def _add_json_option(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_top_k_option(parser: Parser, default: int) -> None:
    parser.add_argument(
        "--top-k", type=int, default=default, metavar="K", help=f"result count (default: {default})"
    )


def _add_encoding_option(parser: Parser) -> None:
    parser.add_argument("--encoding", default="utf-8", help="the input encoding (default: utf-8)")


def _add_input_arguments(parser: Parser, metavar: str = "TEXT") -> None:
    parser.add_argument("texts", metavar=metavar, nargs="*", help="one output line per input")
    parser.add_argument("--file", help="read inputs from this file's lines or table column")
    _add_encoding_option(parser)
    _add_reader_options(parser, ("text_column", "delimiter", "quoting", "header"))


def _add_reader_options(parser: Parser, keys: Sequence[str]) -> None:
    group = parser.add_argument_group("file format", "Needed only if the format is ambiguous.")
    parser.set_defaults(set=[])
    for option in dataclasses.fields(DataConfig):
        if option.name in keys:
            _add_recipe_option(group, option)


def _add_export_limits(parser: Parser) -> None:
    add = parser.add_argument_group("limits", "These are fixed at export.").add_argument
    add("--max-text-bytes", type=int, metavar="N", help="the maximum length of a text")
    add("--max-results", type=int, metavar="N", help="the maximum entities or detections per row")
    add("--candidates", type=int, metavar="N", help="the size of top-k outputs (default: 10)")


def _add_adaptation_options(parser: Parser) -> None:
    add = parser.add_argument_group("adaptation", "These add an adapted perplexity.").add_argument
    add("--mix", action="append", default=[], metavar="MODEL", help="interpolate with this model")
    add("--cache", action="store_true", help="add a neural cache")
    add("--valid", metavar="FILE", help="the validation text for fitting --mix and --cache")
    add("--dynamic", metavar="FILE", help="dynamic evaluation; FILE resembles the training text")


def _add_generation_options(parser: Parser) -> None:
    group = parser.add_argument_group("generation", "The default is greedy decoding.")
    add = group.add_argument
    add("--temperature", type=float, metavar="T", help="sample, with the logits divided by T")
    add("--top-k", type=int, metavar="K", help="sample from the K most probable tokens")
    add("--top-p", type=float, metavar="P", help="nucleus sampling with cumulative probability P")
    add("--seed", type=int, metavar="N", help="the random seed for sampling")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, penalizes repeated tokens")
    _add_beam_options(group, "1, or for a Seq2Seq 5")


def _add_beam_options(group: Any, default_text: str) -> None:
    add = group.add_argument
    add("--num-beams", type=int, metavar="N", help=f"the beam size (default: {default_text})")
    add("--length-penalty", type=float, metavar="X", help="higher favors long outputs (default: 1)")
    add("--max-new-tokens", type=int, metavar="N", help="the token limit (default for prompts: 20)")
    add(
        "--skip-unknown",
        action=argparse.BooleanOptionalAction,
        help="never generate the unknown token (default: skip it)",
    )


def _add_training_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="a zoo entry, a model directory or a .toml file")
    add("--out", metavar="DIR", required=True, help="the output model directory")
    add(
        "--train",
        metavar="FILE",
        nargs="+",
        help="files, globs or -; for pairs, also two aligned files (default: the recipe's dataset)",
    )
    add(
        "--valid",
        metavar="FILE",
        nargs="+",
        help="validation data, which selects the best epoch (default: 5%% of --train)",
    )
    add("--init", metavar="MODEL", help="fine-tune this model, with its network and vocabulary")
    _add_encoding_option(parser)
    add(
        "--save-every",
        type=float,
        metavar="SECONDS",
        help="time between checkpoints (default: a minute, or more for a large model)",
    )
    add("--replicas", type=int, default=1, metavar="N", help="split each batch across N GPUs")
    group = parser.add_argument_group("recipe values")
    group.add_argument(
        "--set",
        type=_parse_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a recipe value, such as network.width=128",
    )
    for option in (*dataclasses.fields(TrainingConfig), *dataclasses.fields(DataConfig)):
        if option.name != "name":
            _add_recipe_option(group, option)


def _add_recipe_option(group: Any, option: dataclasses.Field[Any]) -> None:
    metavars = {bool: "true|false", type(None): "true|false", str: "NAME", tuple: "A,B"}
    choices = "|".join(option.metadata.get("choices", ()))
    group.add_argument(
        f"--{option.name.replace('_', '-')}",
        dest="set",
        action="append",
        type=functools.partial(_parse_recipe_option, option),
        metavar=choices or metavars.get(type(option.default), "N"),
        help=option.metadata["help"],
    )


def _parse_recipe_option(option: dataclasses.Field[Any], text: str) -> tuple[str, Any]:
    is_list = isinstance(option.default, tuple)
    if isinstance(option.default, str) or (is_list and not text.startswith("[")):
        return option.name, text
    return _parse_assignment(f"{option.name}={text}")


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    literal = value if "[" in value else value.lower()
    with contextlib.suppress(ValueError):
        return key.strip(), parse_toml(f"value = {literal}")["value"]
    with contextlib.suppress(ValueError):
        return key.strip(), float(value)  # TOML rejects ".5".
    return key.strip(), value.strip()
