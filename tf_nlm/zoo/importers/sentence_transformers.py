"""The files that the sentence-transformers library adds to a Hugging Face directory."""

from pathlib import Path
from typing import Any

from tf_nlm.zoo.importers.hub import CONFIG, read_json
from tf_nlm.zoo.importers.weight_mapper import check_supported_options

MODULES = "modules.json"
EMBEDDER_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
POOLINGS = {"cls_token": "first", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}


def read_settings(directory: Path) -> dict[str, Any]:
    """Returns the settings of the model and of its Transformer module, if it has modules."""
    if not (directory / MODULES).exists():
        return {}
    settings: dict[str, Any] = read_json(directory / "sentence_bert_config.json", {})
    settings.update(read_json(directory / "config_sentence_transformers.json", {}))
    return settings


def check_labeling_modules(directory: Path, origin: object) -> None:
    """Rejects the modules that would change the logits of a classifier or a tagger."""
    if (directory / MODULES).exists():
        check_supported_options(
            origin, read_settings(directory), default_prompt_name=(), processing_kwargs={}
        )
        types = [name for name, _ in _read_modules(directory)]
        check_supported_options(
            origin, {"modules": types}, modules=(["Transformer"], *EMBEDDER_MODULES)
        )


def read_embedder_options(directory: Path, origin: object) -> dict[str, Any]:
    """Returns the arguments of `Embedder`, except for `max_length`.

    Raises:
        ValueError: If a module or a setting is not supported.
    """
    modules, settings = _read_modules(directory), read_settings(directory)
    types = [name for name, _ in modules]
    check_supported_options(origin, {"modules": types}, modules=EMBEDDER_MODULES)
    check_supported_options(
        origin,
        settings,
        default_prompt_name=(),
        module_output_name="token_embeddings",
        processing_kwargs={},
        query_expansion=(),
        transformer_task="feature-extraction",
    )
    output = (settings.get("modality_config") or {}).get("text", {})
    check_supported_options(
        origin, output, method="forward", method_output_name="last_hidden_state"
    )
    pooling = read_json(directory / Path(modules[1][1]).name / CONFIG)
    modes = [
        key.removeprefix("pooling_mode_")
        for key in pooling
        if key.startswith("pooling_mode_") and pooling[key]
    ]
    mode = pooling.get("pooling_mode") or " and ".join(modes)
    poolings = POOLINGS | {name.partition("_")[0]: value for name, value in POOLINGS.items()}
    check_supported_options(origin, {"pooling_mode": mode}, pooling_mode=tuple(poolings))
    options = {"pooling": poolings[mode], "normalize": "Normalize" in types}
    if settings.get("truncate_dim") is not None:
        options["truncate_dim"] = settings["truncate_dim"]
    return options


def _read_modules(directory: Path) -> list[tuple[str, str]]:
    """Returns the class name and the subdirectory of each module."""
    modules = read_json(directory / MODULES)
    return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
