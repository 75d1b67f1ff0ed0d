"""The tokenizers in Hugging Face directories."""

from pathlib import Path
from typing import Any

import tokenizers

from tf_nlm.text import BytePairTokenizer, WordPieceTokenizer
from tf_nlm.text.byte_pair_tokenizer import END_OF_TEXT
from tf_nlm.text.word_piece_tokenizer import (
    CLS_TOKEN,
    MASK_TOKEN,
    MAX_WORD_LENGTH,
    PAD_TOKEN,
    SEP_TOKEN,
    UNK_TOKEN,
)
from tf_nlm.zoo.importers.hub import read_json
from tf_nlm.zoo.importers.post_processors import Template, create_template, read_template
from tf_nlm.zoo.importers.weight_mapper import check_supported_options

GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
TOKENIZER_CONFIG = "tokenizer_config.json"
MAX_UNUSED_IDS = 2**20


def read_word_pieces(
    directory: Path, vocabulary_size: int | None, lower_case: bool = False
) -> WordPieceTokenizer:
    """Returns BERT's tokenizer.

    Args:
        directory: The checkpoint's directory.
        vocabulary_size: The row count of the embedding matrix, or `None` for the token count.
        lower_case: Whether text is lowercased before the tokenizer's own normalization.
    """
    options, pipeline = _read_tokenizer_files(directory, "vocab.txt")
    check_supported_options(
        directory,
        options,
        tokenizer_class=("BertTokenizer", "BertTokenizerFast", *GENERIC_CLASSES),
        do_basic_tokenize=True,
        never_split=([],),
        pad_token=PAD_TOKEN,
        unk_token=UNK_TOKEN,
        cls_token=CLS_TOKEN,
        sep_token=SEP_TOKEN,
        mask_token=MASK_TOKEN,
    )
    normalizer = pipeline.get("normalizer") or {}
    stages = normalizer.get("normalizers", [])
    if [stage["type"] for stage in stages] == ["Lowercase", "BertNormalizer"]:
        lower_case, normalizer = True, stages[1]  # As sentence-transformers saves do_lower_case.
    if pipeline:
        _check_stages(
            directory,
            pipeline | {"normalizer": normalizer},
            normalizer="BertNormalizer",
            pre_tokenizer="BertPreTokenizer",
        )
        if pipeline.get("post_processor") or options.get("tokenizer_class") in GENERIC_CLASSES:
            _check_bert_template(
                directory, read_template(directory, pipeline.get("post_processor"))
            )
        check_supported_options(directory, normalizer, clean_text=True)
        check_supported_options(
            directory,
            pipeline["model"],
            type="WordPiece",
            continuing_subword_prefix="##",
            max_input_chars_per_word=MAX_WORD_LENGTH,
        )
        ids = pipeline["model"]["vocab"]
    else:
        ids = tokenizers.models.WordPiece.read_file(str(directory / "vocab.txt"))
    added = _read_added_tokens(directory, options, pipeline, ids)
    is_uncased = options.get("do_lower_case", normalizer.get("lowercase", True))
    strip_accents = options.get("strip_accents", normalizer.get("strip_accents"))
    if lower_case and strip_accents is None:
        strip_accents = is_uncased
    return WordPieceTokenizer(
        _create_vocabulary(
            directory, ids | {token: x["id"] for token, x in added.items()}, vocabulary_size
        ),
        lower_case=is_uncased or lower_case,
        strip_accents=strip_accents,
        split_chinese=options.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        ),
        special_tokens=[token for token, x in added.items() if not x.get("normalized")],
        nfc=False,
        added_tokens=[token for token, x in added.items() if x.get("normalized")],
        num_pieces=len(ids) if set(ids.values()) == set(range(len(ids))) else None,
    )


def read_byte_pairs(
    directory: Path,
    vocabulary_size: int | None,
    end_id: int | list[int] | None,
    classifies_pairs: bool = False,
    pad_id: int | None = None,
) -> BytePairTokenizer:
    """Returns GPT-2's tokenizer.

    Args:
        directory: The checkpoint's directory.
        vocabulary_size: The row count of the embedding matrix, or `None` for the token count.
        end_id: The model's `eos_token_id`. Unless it is that of a special token, the tokenizer's
            own `eos_token` ends a text.
        classifies_pairs: Whether the model is a sequence classifier.
        pad_id: The classifier's `pad_token_id`.
    """
    options, pipeline = _read_tokenizer_files(directory, "vocab.json")
    options = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT} | options
    check_supported_options(
        directory,
        options,
        tokenizer_class=("GPT2Tokenizer", "GPT2TokenizerFast", *GENERIC_CLASSES),
        add_prefix_space=False,
    )
    if pipeline:
        _check_stages(directory, pipeline, normalizer="none", pre_tokenizer="ByteLevel")
        check_supported_options(
            directory, pipeline["pre_tokenizer"], add_prefix_space=False, use_regex=True
        )
        check_supported_options(
            directory,
            pipeline["model"],
            type="BPE",
            continuing_subword_prefix="",
            end_of_word_suffix="",
            ignore_merges=False,
        )
        ids, merges = pipeline["model"]["vocab"], pipeline["model"]["merges"]
        template = read_template(directory, pipeline.get("post_processor"))
    else:
        ids = read_json(directory / "vocab.json")
        lines = (directory / "merges.txt").read_text(encoding="utf-8").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        # transformers reads these two keys only if there is no tokenizer.json.
        prefix = [options["bos_token"]] if options.get("add_bos_token") else []
        suffix = [options["eos_token"]] if options.get("add_eos_token") else []
        template = create_template(prefix, suffix + prefix, suffix)
    added = {
        token: x["id"] for token, x in _read_added_tokens(directory, options, pipeline, ids).items()
    }
    vocabulary = _create_vocabulary(directory, ids | added, vocabulary_size)
    eos_token = next((x for x, index in added.items() if index == end_id), options["eos_token"])
    if eos_token not in added:
        raise ValueError(
            f"{directory} has no end token: neither eos_token_id {end_id} nor eos_token "
            f"{eos_token!r} is one of its special tokens"
        )
    prefix, suffix = template.split_single()
    pair_prefix, separator, pair_suffix = template.split_pair()
    if classifies_pairs:
        if (pair_prefix, pair_suffix) != (prefix, suffix):
            raise ValueError(
                f"{directory} has a post_processor that puts {[prefix, suffix]} around one text "
                f"and {[pair_prefix, pair_suffix]} around a pair, which is not supported"
            )
        # transformers classifies at the last token that is not padding.
        while suffix and added.get(suffix[-1]) == pad_id:
            suffix.pop()
    return BytePairTokenizer(
        vocabulary,
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        eos_token,
        list(added),
        ends_lines=False,
        nfc=False,
        prefix_tokens=prefix,
        suffix_tokens=suffix,
        separator_tokens=separator,
    )


def read_max_length(directory: Path) -> int | float | None:
    """Returns the tokenizer's `model_max_length`, which is huge if it sets no limit."""
    options = read_json(directory / TOKENIZER_CONFIG, {})
    max_length: int | float | None = options.get("model_max_length", options.get("max_len"))
    return max_length


def _read_tokenizer_files(
    directory: Path, legacy_file: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the tokenizer's options and its `tokenizer.json`, which is `{}` if absent."""
    if not any((directory / name).exists() for name in ("tokenizer.json", legacy_file)):
        raise FileNotFoundError(f"{directory} has no tokenizer.json and no {legacy_file}")
    options = read_json(directory / TOKENIZER_CONFIG, {})
    if "added_tokens_decoder" not in options:
        options |= read_json(directory / "special_tokens_map.json", {})
    check_supported_options(directory, options, split_special_tokens=False)
    tokens = {k: x["content"] for k, x in options.items() if isinstance(x, dict) and "content" in x}
    return options | tokens, read_json(directory / "tokenizer.json", {})


def _check_bert_template(directory: Path, template: Template) -> None:
    if template != create_template([CLS_TOKEN], [SEP_TOKEN], [SEP_TOKEN]):
        raise ValueError(
            f"{directory} has a post_processor other than {CLS_TOKEN} A {SEP_TOKEN} B {SEP_TOKEN} "
            "with B in segment 1, which is not supported"
        )


def _check_stages(directory: Path, pipeline: dict[str, Any], **stages: str) -> None:
    stage_types = {name: (pipeline.get(name) or {}).get("type", "none") for name in stages}
    check_supported_options(directory, stage_types, **stages)


def _read_added_tokens(
    directory: Path, options: dict[str, Any], pipeline: dict[str, Any], ids: dict[str, int]
) -> dict[str, dict[str, Any]]:
    """Returns the `id` and flags of each added token, from three generations of file formats."""
    special_tokens = [
        x for key, x in options.items() if key.endswith("_token") and isinstance(x, str)
    ]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = options.get(key) or []
        extra = extra.values() if isinstance(extra, dict) else extra
        special_tokens += [x["content"] if isinstance(x, dict) else x for x in extra]
    tokens: dict[int, dict[str, Any]] = {ids[x]: {"content": x} for x in special_tokens if x in ids}
    for text, index in read_json(directory / "added_tokens.json", {}).items():
        tokens[index] = {"content": text, "normalized": text not in special_tokens}
    tokens |= {int(index): x for index, x in options.get("added_tokens_decoder", {}).items()}
    tokens |= {token["id"]: token for token in pipeline.get("added_tokens", [])}
    for token in tokens.values():
        origin = f"{directory}: the token {token['content']!r}"
        check_supported_options(origin, token, lstrip=False, rstrip=False, single_word=False)
    return {token["content"]: token | {"id": index} for index, token in tokens.items()}


def _create_vocabulary(directory: Path, ids: dict[str, int], size: int | None) -> list[str]:
    """Lists tokens by id. Unused embedding rows get names that no text can produce."""
    tokens = {index: token for token, index in ids.items()}
    token_count = max(tokens, default=0) + 1
    if token_count > (size or len(tokens) + MAX_UNUSED_IDS):
        limit = f"its vocab_size is {size}" if size else f"it lists only {len(tokens)}"
        raise ValueError(f"{directory} has {token_count} tokens, but {limit}")
    return [tokens.get(index, f"<unused {index}>") for index in range(size or token_count)]
