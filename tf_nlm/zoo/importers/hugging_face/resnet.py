"""The converter for ResNets in the formats of timm and of transformers."""

import re
from collections import Counter

import numpy as np

from tf_nlm.models import ResNet
from tf_nlm.zoo.importers.hub import read_json
from tf_nlm.zoo.importers.hugging_face.converter import Converter, Options
from tf_nlm.zoo.importers.weight_mapper import WeightMapper, check_supported_options

NORM_EPSILON = 1e-5
STATISTICS = {"mean": "mean", "std": "deviation", "image_mean": "mean", "image_std": "deviation"}


class ResNetConverter(Converter):
    model_type_suffix = r"\d*"  # timm appends the depth.

    def convert_config(self) -> Options:
        """Returns the pixel statistics. The other arguments follow from the weights."""
        path = self.directory / "preprocessor_config.json"
        settings = self.config.get("pretrained_cfg") or read_json(path, {})
        return {name: settings[key] for key, name in STATISTICS.items() if key in settings}

    def read_model(self) -> ResNet:
        mapper = self.read_weights(self.open_weights())
        check_supported_options(
            self.origin,
            self.config,
            downsample_in_bottleneck=False,
            downsample_in_first_stage=False,
            hidden_act="relu",
        )
        mapper.discard(r"(fc|classifier)\..*|.*\.num_batches_tracked")
        block_ids = sorted(
            (int(match[1]), int(match[2]))
            for name in mapper.unused_weights
            if (match := re.fullmatch(r"layer(\d+)\.(\d+)\.conv1\.weight", name))
        )
        _fold_batch_norm(mapper, "conv1", "bn1", "stem")
        network = ResNet(
            depths=list(Counter(stage for stage, _ in block_ids).values()),
            bottleneck="layer1.0.conv3.weight" in mapper.unused_weights,
            width=len(mapper.mapped_weights["stem.bias"]),
            **self.convert_config(),
        )
        for index, (block_id, block) in enumerate(zip(block_ids, network.blocks, strict=True)):
            source, target = "layer{}.{}".format(*block_id), f"blocks.{index}"
            for i in range(len(block.convolutions)):
                layer_names = f"{source}.conv{i + 1}", f"{source}.bn{i + 1}"
                _fold_batch_norm(mapper, *layer_names, f"{target}.convolutions.{i}")
            if block.shortcut is not None:
                layer_names = f"{source}.downsample.0", f"{source}.downsample.1"
                _fold_batch_norm(mapper, *layer_names, f"{target}.shortcut")
        return mapper.load_into(network)

    def standardize_name(self, name: str) -> str:
        """Converts a weight name of transformers to that of timm."""
        name = super().standardize_name(name).removeprefix("resnet.")
        name = name.replace("embedder.embedder", "layer.0")
        name = re.sub(r"encoder\.stages\.(\d+)\.layers", lambda x: f"layer{int(x[1]) + 1}", name)
        for layer, timm_layer, index in (("convolution", "conv", 0), ("normalization", "bn", 1)):
            name = name.replace(f"shortcut.{layer}", f"downsample.{index}")
            name = name.replace(layer, timm_layer)
        return re.sub(r"layer\.(\d)\.(conv|bn)", lambda x: f"{x[2]}{int(x[1]) + 1}", name)


def _fold_batch_norm(mapper: WeightMapper, convolution: str, norm: str, target_name: str) -> None:
    gamma, beta, mean, variance = (
        mapper.pop_weight(f"{norm}.{name}").astype(np.float32)
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gamma / np.sqrt(variance + NORM_EPSILON)
    kernel = mapper.pop_weight(f"{convolution}.weight").transpose(2, 3, 1, 0)
    mapper.mapped_weights[f"{target_name}.kernel"] = kernel * scale
    mapper.mapped_weights[f"{target_name}.bias"] = beta - mean * scale
