"""A run's training and validation splits: lines, labeled texts, tagged sentences or pairs."""

import functools
import hashlib
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tf_nlm.common.atomic_files import compute_sha256
from tf_nlm.common.validation import validate_text, validate_text_list
from tf_nlm.data import Labelled, Lines, Pair, ReadReport, Sound, Tagged
from tf_nlm.data.datasets import registry as datasets
from tf_nlm.data.formats.report import format_value
from tf_nlm.data.spool import SpooledLines
from tf_nlm.tasks.registry import find_task_class
from tf_nlm.text.chunking import split_long_line
from tf_nlm.training.reading import get_example_type, match_label_case, read_examples
from tf_nlm.training.recipe import DataConfig, Recipe

VALIDATION_FRACTION = 0.05
MAX_LISTED_LABELS = 40
MAX_EXAMPLE_LENGTH = 200


@dataclass(frozen=True)
class DataSplits:
    name: str
    """The dataset's name, or empty for a user's data."""
    train: Iterable[Any]
    valid: Iterable[Any]
    report: ReadReport = field(default_factory=ReadReport)
    first_example: Any = None
    """The first example of the input, because `train` may be shuffled or sampled."""

    @classmethod
    def from_dataset(cls, recipe: Recipe) -> "DataSplits":
        if not (name := recipe.data.name):
            raise ValueError("the recipe names no data set, so it needs text to train on")
        if recipe.data.drop_labels:
            raise ValueError(f"drop_labels applies to your own data, not to the data set {name}")
        train, valid = datasets.load(name, "train"), datasets.load(name, "valid")
        example = next(iter(train))
        if not isinstance(example, get_example_type(find_task_class(recipe.task["name"]))):
            raise ValueError(f"a {recipe.task['name']} cannot learn from the data set {name}")
        return cls(name, _sample_examples(recipe.data, train), valid)

    @classmethod
    def from_examples(
        cls, recipe: Recipe, train: Iterable[Any], valid: Iterable[Any] | None
    ) -> "DataSplits":
        """Without `valid`, the end of `train` is held out."""
        task_class = find_task_class(recipe.task["name"])
        report = ReadReport()
        train = read_examples(task_class, train, recipe.data, report)
        is_valid_file = isinstance(valid, Lines)
        if valid is not None:
            valid = read_examples(task_class, valid, recipe.data, report)
        if task_class.example_type is str:
            return cls._from_lines(recipe.data, train, valid, report)
        examples = list(train)
        first_example = examples[0] if examples else None
        if valid is not None:
            valid = match_label_case(list(valid), examples, report) if is_valid_file else valid
            return cls("", _sample_examples(recipe.data, examples), valid, report, first_example)
        train, valid = [], []
        for group_train, group_valid in map(
            _split_examples, task_class.stratify_examples(recipe.task, examples)
        ):
            train, valid = train + group_train, valid + group_valid
        return cls("", _sample_examples(recipe.data, train), valid, report, first_example)

    @classmethod
    def _from_lines(
        cls, data: DataConfig, train: Iterable[str], valid: Iterable[str] | None, report: ReadReport
    ) -> "DataSplits":
        """Spools the lines to disk in one pass. A very long line is chunked, so it can be split."""
        text = SpooledLines(
            chunk for line in _skip_blank_lines(train) for chunk in split_long_line(line)
        )
        if valid is not None:
            return cls(
                "", _sample_examples(data, text), SpooledLines(_skip_blank_lines(valid)), report
            )
        split_index = len(text) - _count_validation_examples(len(text))
        train, valid = _LineRange(text, 0, split_index), _LineRange(text, split_index, len(text))
        return cls("", _sample_examples(data, train), valid, report)

    def describe(self) -> str:
        """Returns a few lines: the first example, the label or tag counts, and what was skipped.

        The counts cover `train` and `valid`. The length is bounded, and control characters are
        escaped.
        """
        example = self.first_example or next((x for x in self.train if x), "")
        lines = [f"first example: {_format_example(example)}"]
        examples = itertools.chain(self.train, self.valid)
        if isinstance(example, Labelled):
            lines.append(_format_counts("labels", Counter(str(x.label) for x in examples)))
        elif isinstance(example, Tagged):
            lines.append(_format_counts("tags", Counter(tag for x in examples for tag in x.tags)))
        return "\n".join([*lines, *self.report.format_lines()])

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        compute_checksum = functools.cache(compute_sha256)
        for example in itertools.chain(self.train, [""], self.valid):
            match example:
                case Pair(Path() as path, target):
                    example = compute_checksum(path), target
                case Pair(Sound(samples, rate), target):
                    example = hashlib.sha256(samples.tobytes()).hexdigest(), rate, target
            digest.update(f"{example}\n".encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class _LineRange:
    lines: SpooledLines
    start: int
    stop: int

    def __iter__(self) -> Iterator[str]:
        return self.lines.between(self.start, self.stop)


def _format_example(example: Any) -> str:
    match example:
        case Tagged(words, tags):
            items = itertools.islice(zip(words, tags, strict=False), MAX_EXAMPLE_LENGTH)
            parts: list[Any] = [" ".join(f"{word}/{tag}" for word, tag in items)]
        case Pair(Sound(samples, rate), target):
            parts = [f"{len(samples):,} samples at {rate} Hz", target]
        case Pair(source, target):
            parts = [str(source), target]
        case _:
            parts = list(example) if isinstance(example, Labelled) else [example]
    return " -> ".join(format_value(part, MAX_EXAMPLE_LENGTH) for part in parts)


def _format_counts(name: str, counts: Counter[str]) -> str:
    """Lists the most and least frequent labels, because a misparsed label is often rare."""
    items = [f"{format_value(label)} {count:,}" for label, count in counts.most_common()]
    if len(items) > MAX_LISTED_LABELS:
        items[MAX_LISTED_LABELS // 2 : -MAX_LISTED_LABELS // 2] = ["..."]
    return f"{name} ({len(counts):,}): {', '.join(items)}"


def _skip_blank_lines(lines: Iterable[str]) -> Iterator[str]:
    return (
        line
        for line in map(validate_text, validate_text_list(lines))
        if line and not line.isspace()
    )


def _count_validation_examples(count: int) -> int:
    if count < 2:
        raise ValueError("the text has too few lines to hold some out; give validation text")
    return max(1, round(count * VALIDATION_FRACTION))


def _split_examples(examples: list[Any]) -> tuple[list[Any], list[Any]]:
    groups = defaultdict(list)
    for index, example in enumerate(examples):  # An image's captions stay together.
        has_source = isinstance(example, Pair) and not isinstance(example.source, Sound)
        groups[example.source if has_source else index].append(example)
    parts = list(groups.values())
    split_index = -_count_validation_examples(len(parts))
    if not isinstance(examples[0], Tagged):  # Such files are often sorted.
        random.Random(0).shuffle(parts)
    return list(itertools.chain(*parts[:split_index])), list(itertools.chain(*parts[split_index:]))


def _sample_examples(data: DataConfig, examples: Iterable[Any]) -> Iterable[Any]:
    if not data.most_examples:
        return examples
    count = sum(1 for _ in examples)
    indices = set(random.Random(0).sample(range(count), min(data.most_examples, count)))
    return [example for index, example in enumerate(examples) if index in indices]
