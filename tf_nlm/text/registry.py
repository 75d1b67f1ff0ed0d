"""Serialization of tokenizers, which stored models identify by `kind`."""

from collections.abc import Mapping
from typing import Any

from tf_nlm.common.validation import create_unknown_name_error
from tf_nlm.text.byte_pair_tokenizer import BytePairTokenizer
from tf_nlm.text.spelling_tokenizer import SpellingTokenizer
from tf_nlm.text.tokenizer import Tokenizer
from tf_nlm.text.word_piece_tokenizer import WordPieceTokenizer
from tf_nlm.text.word_tokenizer import WordTokenizer

TOKENIZERS: dict[str, Any] = {
    cls.kind: cls
    for cls in (WordTokenizer, SpellingTokenizer, BytePairTokenizer, WordPieceTokenizer)
}


def deserialize_tokenizer(config: Mapping[str, Any]) -> Tokenizer:
    """The inverse of `get_config`."""
    options = dict(config)
    kind = options.pop("kind", WordTokenizer.kind)
    if kind not in TOKENIZERS:
        raise create_unknown_name_error("tokenizer", kind, TOKENIZERS)
    tokenizer: Tokenizer = TOKENIZERS[kind](**options)
    return tokenizer


def deserialize_tokenizers(config: Mapping[str, Any]) -> dict[str, Tokenizer]:
    """Returns a task's tokenizer arguments. The inverse of `serialize_tokenizers`."""
    main_config = {key: value for key, value in config.items() if key != "source"}
    configs = {"tokenizer": main_config, "source_tokenizer": config.get("source")}
    return {name: deserialize_tokenizer(options) for name, options in configs.items() if options}


def serialize_tokenizers(tokenizers: Mapping[str, Tokenizer]) -> dict[str, Any]:
    """Returns the config of a task's tokenizer, with any source tokenizer nested under `source`."""
    config = tokenizers["tokenizer"].get_config() if tokenizers else {}
    if "source_tokenizer" in tokenizers:
        config["source"] = tokenizers["source_tokenizer"].get_config()
    return config
