"""Inference commands, which print one line per input text or file."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import tf_nlm
from tf_nlm.cli.inputs import read_inputs, read_paths, read_single_texts
from tf_nlm.cli.output import escape_controls, print_json, print_line
from tf_nlm.decoding.config import GenerationConfig

INVALID_INPUT_STATUS = 2
FILE_BATCH_SIZE = 64


def score(options: Namespace) -> None:
    """Print the natural-log probability of each sentence."""
    texts = read_single_texts(options)
    for log_prob in load_model_with_method("score", options.model).score(texts):
        print(f"{log_prob:.4f}")


def generate(options: Namespace) -> None:
    """Continue each prompt. The output for a single TEXT is streamed."""
    texts, generation_options = read_single_texts(options), get_generation_options(options)
    model = load_model_with_method("generate", options.model)
    if len(options.texts) == 1:
        for fragment in model.stream(texts[0], **generation_options):
            print("\n".join(map(escape_controls, fragment.split("\n"))), end="", flush=True)
        print()
        return
    can_break_lines = model.tokenizer.kind == "bpe"
    for continuation in model.generate(texts, **generation_options):
        # Escapes backslashes, to distinguish them from escaped line breaks.
        print_line(continuation.replace("\\", "\\\\") if can_break_lines else continuation)


def embed(options: Namespace) -> None:
    """Print the embedding of each text as space-separated numbers."""
    import numpy as np

    texts = read_single_texts(options)
    model = load_model_with_method("embed", options.model)
    np.savetxt(
        sys.stdout, model.embed(texts, **get_explicit_options(options, "truncation")), "%.7g"
    )


def fill_mask(options: Namespace) -> None:
    """Print the most probable tokens for each [MASK], as JSON."""
    texts = read_single_texts(options)
    predictions = load_model_with_method("fill_mask", options.model).fill_mask(
        list(filter(str.strip, texts)), options.top_k, **get_explicit_options(options, "truncation")
    )
    results = iter(predictions)
    for text in texts:
        print_json([candidate._asdict() for candidate in next(results)] if text.strip() else [])


def classify(options: Namespace) -> None:
    """Print the label of each text, or with --json the probability of each label."""
    texts: list[Any] = read_inputs(options, has_tab_pairs=options.pairs)
    if options.pairs:
        texts = [_split_pair(text, text_number) for text_number, text in enumerate(texts, start=1)]
    model = load_model_with_method("classify", options.model)
    kwargs = get_explicit_options(options, "truncation")
    if len(model.labels) == 1:
        print(*(f"{logit:.4f}" for (logit,) in model.logits(texts, **kwargs)), sep="\n")
    elif options.json:
        for probabilities in model.probabilities(texts, **kwargs).tolist():
            print_json(dict(zip(model.labels, probabilities, strict=True)))
    else:
        for label in model.classify(texts, **kwargs):
            print_line(label)


def _split_pair(text: str | tuple[str, str], text_number: int) -> list[str]:
    if not isinstance(text, str):
        return list(text)
    pair = text.split("\t") if text.strip() else ["", ""]
    if len(pair) != 2:
        raise ValueError(f"text {text_number} is not two texts with one tab between them")
    return pair


def tag(options: Namespace) -> None:
    """Print the entities of each text, as JSON."""
    texts, kwargs = read_single_texts(options), get_explicit_options(options, "truncation")
    for entities in load_model_with_method("tag", options.model).tag(texts, **kwargs):
        print_json([entity._asdict() for entity in entities])


def translate(options: Namespace) -> None:
    """Print the translation of each text."""
    texts = read_single_texts(options, ("source", "src", "input"))
    decode = _create_decoder("translate", options)
    try:
        results = decode(texts)
    except ValueError as error:
        raise ValueError(f"{options.file}: {error}" if options.file else error) from error
    for result in results:
        (print_json if options.n_best else print_line)(result)


def caption(options: Namespace) -> int:
    """Print a caption for each image file."""
    paths = read_paths(options)
    return _print_file_results(paths, _create_decoder("caption", options), options.n_best)


def transcribe(options: Namespace) -> int:
    """Print the transcript of each audio file."""
    paths = read_paths(options)
    return _print_file_results(paths, _create_decoder("transcribe", options), options.n_best)


def detect(options: Namespace) -> int:
    """Print the times of the trigger word in each audio file, in seconds, as JSON."""
    paths = read_paths(options)
    model = load_model_with_method("detect", options.model)
    return _print_file_results(paths, lambda batch: list(map(model.detect, batch)), is_json=True)


def _create_decoder(method_name: str, options: Namespace) -> Callable[[list[str]], list[Any]]:
    """Returns a function from sources to their texts, or with `--n-best` to their hypotheses."""
    generation_options = get_generation_options(options)
    model = load_model_with_method(method_name, options.model)
    if isinstance(model, tf_nlm.tasks.Seq2Seq):
        model.require_method(method_name)
    elif options.n_best or generation_options.keys() - {"num_beams"}:
        raise ValueError(
            f"a {type(model).__name__} accepts no generation option except --num-beams"
        )

    def decode(sources: list[str]) -> list[Any]:
        if not options.n_best:
            return list(getattr(model, method_name)(sources, **generation_options))
        results = model.n_best(sources, **generation_options)
        return [[hypothesis._asdict() for hypothesis in hypotheses] for hypotheses in results]

    return decode


def _print_file_results(
    paths: list[str], process: Callable[[list[str]], list[Any]], is_json: bool
) -> int:
    """Prints a line for each path, and returns the exit status.

    A file that cannot be read is reported on standard error. Its line is empty, or JSON's null.
    """
    results, status = _process_files([path for path in paths if path], process), 0
    for path in paths:
        result = next(results) if path else []
        if isinstance(result, Exception):
            message = str(result) if path in str(result) else f"{path}: {result}"
            print(f"tf-nlm: {escape_controls(message)}", file=sys.stderr)
            result, status = None, INVALID_INPUT_STATUS
        if is_json:
            print_json(result)
        else:
            print_line(result or "")
    return status


def _process_files(
    paths: list[str], process: Callable[[list[str]], list[Any]], batch_size: int = FILE_BATCH_SIZE
) -> Iterator[Any]:
    """Yields each file's result or exception. A batch that fails is retried in halves."""
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        try:
            yield from process(batch)
        except (OSError, ValueError) as error:
            if len(batch) > 1:
                yield from _process_files(batch, process, (len(batch) + 1) // 2)
            else:
                yield error


def find_similar_words(options: Namespace) -> None:
    """Print the nearest neighbors of each word with their cosine similarities, as JSON."""
    words = [text.strip() for text in read_single_texts(options, ("word",))]
    vectors = load_model_with_method("most_similar", options.model)
    results = iter(vectors.most_similar_batch(list(filter(None, words)), topn=options.top_k))
    for word in words:
        _print_neighbors(next(results) if word else [])


def solve_analogy(options: Namespace) -> None:
    """Print what is to C as B is to A: the nearest words to B - A + C, as JSON."""
    vectors = load_model_with_method("analogy", options.model)
    _print_neighbors(vectors.analogy(options.a, options.b, options.c, options.top_k))


def load_model_with_method(method_name: str, model_name: str) -> Any:
    return require_method(method_name, tf_nlm.zoo.load(model_name), model_name)


def require_method(method_name: str, model: Any, model_name: str) -> Any:
    if not hasattr(model, method_name):
        raise ValueError(
            f"{model_name} holds the task {type(model).__name__}, which has no {method_name}"
        )
    return model


def get_generation_options(options: Namespace) -> dict[str, Any]:
    """Returns the `GenerationConfig` fields that the command line sets."""
    names = [field.name for field in dataclasses.fields(GenerationConfig)]
    values = get_explicit_options(options, *names)
    GenerationConfig(**values)  # Validates them before a model is loaded.
    return values


def get_explicit_options(options: Namespace, *names: str) -> dict[str, Any]:
    """Returns the options among `names` that the command line sets."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _print_neighbors(neighbors: list[tuple[str, float]]) -> None:
    print_json({word: round(similarity, 4) for word, similarity in neighbors})
