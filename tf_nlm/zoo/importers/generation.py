"""The generation settings of a Hugging Face checkpoint."""

import json
from pathlib import Path
from typing import Any

from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.text import Tokenizer
from tf_nlm.zoo.importers.hub import read_json
from tf_nlm.zoo.importers.weight_mapper import check_supported_options

GENERATION_CONFIG = "generation_config.json"
DEFAULT_TOP_K = 50
"""The `top_k` of transformers, unless the checkpoint sets one."""

# Keys that change the text and are not implemented, with the values at which they have no effect.
NEUTRAL_VALUES: dict[str, Any] = {
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_decoder_ids": ([],),
    "forced_eos_token_id": (),
    "guidance_scale": 1,
    "max_time": (),
    "min_length": (0, 1),  # It counts the prompt, which has at least one token.
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "token_healing": False,
    "watermarking_config": (),
}
NEUTRAL_SAMPLING_VALUES: dict[str, Any] = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_p": 0,
    "num_beams": 1,
    "top_h": (),
    "typical_p": 1,
}
NEUTRAL_BEAM_VALUES: dict[str, Any] = {
    "diversity_penalty": 0,
    "early_stopping": (False, "never"),
    "num_beam_groups": 1,
    "renormalize_logits": False,
}


def read_generation_options(
    directory: Path, config: dict[str, Any], tokenizer: Tokenizer, origin: object
) -> dict[str, Any]:
    """Returns the arguments of `LanguageModel` that differ from its defaults.

    As in transformers, `config` applies only if there is no `generation_config.json`.

    Raises:
        ValueError: If a setting that changes the generated text is not supported.
    """
    settings = read_json(directory / GENERATION_CONFIG, config)
    settings = {name: value for name, value in settings.items() if value is not None}
    check_supported_options(origin, settings, **NEUTRAL_VALUES)
    end_ids = _select_ids(settings.get("eos_token_id", []), tokenizer)
    # transformers never suppresses an EOS token as a bad word.
    bad_words = [x for x in settings.get("bad_words_ids", []) if len(x) != 1 or x[0] not in end_ids]
    if any(len(word) != 1 for word in bad_words):
        raise ValueError(
            f"{origin} sets bad_words_ids to {bad_words!r:.80}; only single tokens are supported"
        )
    suppressed_ids = [*settings.get("suppress_tokens", []), *(word[0] for word in bad_words)]
    defaults = _read_generation_defaults(settings, origin)
    options = {
        "end_ids": [] if end_ids == [tokenizer.eos_id] else end_ids,
        "suppressed_ids": _select_ids(suppressed_ids, tokenizer),
        "generation_defaults": defaults and json.dumps(defaults),
    }
    return {name: value for name, value in options.items() if value}


def _select_ids(ids: int | list[int], tokenizer: Tokenizer) -> list[int]:
    """Drops the ids outside the vocabulary, which no model generates."""
    ids = ids if isinstance(ids, list) else [ids]
    return sorted({token_id for token_id in ids if 0 <= token_id < tokenizer.vocabulary_size})


def _read_generation_defaults(settings: dict[str, Any], origin: object) -> dict[str, Any]:
    names = ("max_new_tokens", "num_beams", "length_penalty", "repetition_penalty")
    defaults = {
        name: settings[name]
        for name in names
        if name in settings and settings[name] != getattr(GenerationConfig(), name)
    }
    if settings.get("do_sample"):
        check_supported_options(f"{origin}, with do_sample,", settings, **NEUTRAL_SAMPLING_VALUES)
        defaults["temperature"] = settings.get("temperature", 1.0)
        if top_k := settings.get("top_k", DEFAULT_TOP_K):
            defaults["top_k"] = top_k
        if settings.get("top_p", 1) != 1:
            defaults["top_p"] = settings["top_p"]
    elif "num_beams" in defaults:
        check_supported_options(f"{origin}, with num_beams,", settings, **NEUTRAL_BEAM_VALUES)
    try:
        GenerationConfig(**defaults)
    except ValueError as error:
        raise ValueError(f"{origin} has an invalid generation setting: {error}") from error
    return defaults
