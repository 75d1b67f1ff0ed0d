"""The tokens that a Hugging Face tokenizer puts around and between texts."""

from typing import Any, NamedTuple


class Template(NamedTuple):
    """The layouts of one text and of a pair.

    An item is a token or the index of a text, with its segment id.
    """

    single: list[tuple[str | int, int]]
    pair: list[tuple[str | int, int]]

    def split_single(self) -> list[list[str]]:
        """Returns the tokens before and after the text."""
        return _split_at_texts(self.single)

    def split_pair(self) -> list[list[str]]:
        """Returns the tokens before, between and after the texts."""
        return _split_at_texts(self.pair)


def create_template(prefix: list[str], separator: list[str], suffix: list[str]) -> Template:
    """Returns the layouts in which the second text and the suffix after it are segment 1."""
    single: list[str | int] = [*prefix, 0, *suffix]
    first: list[str | int] = [*prefix, 0, *separator]
    second: list[str | int] = [1, *suffix]
    return Template([(x, 0) for x in single], [(x, 0) for x in first] + [(x, 1) for x in second])


def read_template(origin: object, processor: dict[str, Any] | None) -> Template:
    """Returns the layouts of the `post_processor` of a `tokenizer.json`.

    Raises:
        ValueError: If its type is unknown, or it omits, repeats or swaps a text.
    """
    stages = [processor] if processor else []
    if processor and processor["type"] == "Sequence":
        stages = processor["processors"]
    stages = [stage for stage in stages if stage["type"] != "ByteLevel"]  # It only trims offsets.
    match [stage["type"] for stage in stages]:
        case []:
            return create_template([], [], [])
        case ["BertProcessing"]:
            cls_token, sep_token = stages[0]["cls"][0], stages[0]["sep"][0]
            return create_template([cls_token], [sep_token], [sep_token])
        case ["TemplateProcessing"]:
            return Template(
                _read_layout(origin, stages[0], "single", text_count=1),
                _read_layout(origin, stages[0], "pair", text_count=2),
            )
        case types:
            raise ValueError(
                f"{origin} sets post_processor to {' and '.join(types)}, which is not supported"
            )


def _read_layout(
    origin: object, processor: dict[str, Any], name: str, text_count: int
) -> list[tuple[str | int, int]]:
    layout: list[tuple[str | int, int]] = []
    for piece in processor[name]:
        if text := piece.get("Sequence"):
            layout.append((int(text["id"] != "A"), text["type_id"]))
        else:
            special = piece["SpecialToken"]
            tokens = processor["special_tokens"][special["id"]]["tokens"]
            layout += [(token, special["type_id"]) for token in tokens]
    if [item for item, _ in layout if isinstance(item, int)] != list(range(text_count)):
        raise ValueError(
            f"{origin} has a post_processor whose {name} template omits, repeats or swaps a text, "
            "which is not supported"
        )
    return layout


def _split_at_texts(layout: list[tuple[str | int, int]]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for item, _ in layout:
        if isinstance(item, int):
            parts.append([])
        else:
            parts[-1].append(item)
    return parts
