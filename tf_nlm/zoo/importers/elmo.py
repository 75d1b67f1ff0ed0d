"""ELMo in its published format: an options file and HDF5 weights."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tf_nlm.models import ELMo
from tf_nlm.models.size_limits import enforce_stored_sizes
from tf_nlm.tasks import Embedder, TextTask
from tf_nlm.text import SpellingTokenizer
from tf_nlm.zoo.importers.hub import read_json
from tf_nlm.zoo.importers.weight_mapper import WeightMapper, check_supported_options

OPTIONS_PATTERN, WEIGHTS_PATTERN = "*options.json", "*weights.hdf5"


def read_directory(directory: Path) -> TextTask:
    options_path = _find_single_file(directory, OPTIONS_PATTERN)
    weights_path = _find_single_file(directory, WEIGHTS_PATTERN)
    try:
        options = read_json(options_path)
        tokenizer = SpellingTokenizer(
            max_characters=options["char_cnn"]["max_characters_per_token"], nfc=False
        )
        network_options = _get_network_options(options_path, options["lstm"], options["char_cnn"])
        with _open_datasets(weights_path) as datasets:
            shapes = {name: dataset.shape for name, dataset in datasets.items()}
            with enforce_stored_sizes(network_options, shapes, weights_path):
                model = Embedder(ELMo(**network_options), tokenizer)
            arrays = {name: dataset[()] for name, dataset in datasets.items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{options_path} has a missing or invalid option: {error}") from error
    network, mapper = model.network, WeightMapper(weights_path, arrays)
    mapper.map_weight("char_embed", "characters.embedding.embeddings")
    for index in range(len(network.characters.convolutions)):
        layer = f"characters.convolutions.{index}"
        mapper.mapped_weights[f"{layer}.kernel"] = mapper.pop_weight(f"CNN/W_cnn_{index}")[0]
        mapper.map_weight(f"CNN/b_cnn_{index}", f"{layer}.bias")
    for index in range(len(network.characters.highways)):
        for source_name, target_name in (("carry", "gate"), ("transform", "transform")):
            layer = f"characters.highways.{index}.{target_name}"
            mapper.map_weight(f"CNN_high_{index}/W_{source_name}", f"{layer}.kernel")
            mapper.map_weight(f"CNN_high_{index}/b_{source_name}", f"{layer}.bias")
    if "CNN_proj/W_proj" in mapper.unused_weights:
        mapper.map_weight("CNN_proj/W_proj", "projection.kernel")
        mapper.map_weight("CNN_proj/b_proj", "projection.bias")
    for direction, stack in enumerate(("forwards", "backwards")):
        for layer_index in range(len(network.forwards)):
            source_name = f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer_index}/LSTMCell"
            _map_lstm(mapper, source_name, f"{stack}.{layer_index}", network.width)
    mapper.mapped_weights |= {
        f"mix.{weight.name}": weight.numpy() for weight in network.mix.weights
    }
    return mapper.load_into(model)


def _get_network_options(origin: Path, lstm: dict[str, Any], cnn: dict[str, Any]) -> dict[str, Any]:
    check_supported_options(origin, cnn, n_characters=(261, 262))
    counts, widths = dict(cnn["filters"]), [width for width, _ in cnn["filters"]]
    check_supported_options(origin, {"filter widths": widths}, **{"filter widths": sorted(counts)})
    if not 0 < max(widths, default=0) <= cnn["max_characters_per_token"]:
        raise ValueError(
            f"{origin}: filter widths must be 1 to max_characters_per_token, not {widths!r:.80}"
        )
    return {
        "width": lstm["projection_dim"],
        "cell_width": lstm["dim"],
        "num_layers": lstm.get("n_layers", 1),
        "character_width": cnn["embedding"]["dim"],
        "filters": [counts.get(width, 0) for width in range(1, max(widths) + 1)],
        "num_highways": cnn.get("n_highway", 0),
        "activation": cnn["activation"],
        "residual": lstm["use_skip_connections"],
        "cell_clip": lstm.get("cell_clip") or 0.0,
        "projection_clip": lstm.get("proj_clip") or 0.0,
    }


def _map_lstm(mapper: WeightMapper, source_name: str, target_name: str, width: int) -> None:
    def reorder_gates(x: Any) -> Any:
        input_gate, candidate, forget_gate, output_gate = np.split(x, 4, axis=-1)
        # TensorFlow 1 added 1 to the forget gate in its code, not in its weights.
        forget_gate = forget_gate + (1 if x.ndim == 1 else 0)
        return np.concatenate([input_gate, forget_gate, candidate, output_gate], axis=-1)

    kernel = reorder_gates(mapper.pop_weight(f"{source_name}/W_0"))
    bias = reorder_gates(mapper.pop_weight(f"{source_name}/B"))
    input_kernel, recurrent_kernel = np.split(kernel, [width])
    mapper.mapped_weights[f"{target_name}.projection.kernel"] = input_kernel
    mapper.mapped_weights[f"{target_name}.projection.bias"] = bias
    mapper.mapped_weights[f"{target_name}.cell.recurrent_kernel"] = recurrent_kernel
    mapper.map_weight(f"{source_name}/W_P_0", f"{target_name}.cell.output_kernel")


@contextlib.contextmanager
def _open_datasets(path: Path) -> Iterator[dict[str, h5py.Dataset]]:
    datasets = {}

    def collect_dataset(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise ValueError(f"{path} stores {name} in another file, which is not read")
            datasets[name] = item

    try:
        with h5py.File(path, "r") as file:
            file.visititems(collect_dataset)
            yield datasets
    except OSError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _find_single_file(directory: Path, pattern: str) -> Path:
    paths = list(directory.glob(pattern))
    if len(paths) != 1:
        raise ValueError(f"{directory} must contain one file named {pattern}, and has {len(paths)}")
    return paths[0]
