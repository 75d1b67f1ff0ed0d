"""The base class of the tasks that classify each time step of audio."""

from typing import Any

import numpy as np
from keras import ops

from tf_nlm.common.types import Floats
from tf_nlm.data.media import AudioInput
from tf_nlm.layers.linear import Linear
from tf_nlm.models.audio_rnn import AudioRNN
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.features import collate_sources, extract_audio_features
from tf_nlm.tasks.network_task import NetworkTask


class AudioTask(NetworkTask):
    """An `AudioRNN` with a linear head of `classes` outputs."""

    network: AudioRNN

    def __init__(self, network: AudioRNN, classes: int, **kwargs: Any) -> None:
        if not isinstance(network, AudioRNN):
            raise TypeError(
                f"{type(self).__name__} takes an AudioRNN, not {type(network).__name__}"
            )
        super().__init__(network, **kwargs)
        # Named so that Muon, which selects weights by name, leaves it to AdamW like other heads.
        self.head = Linear(classes, dtype=self.dtype_policy, name="output_embeddings")
        self.build_from_inputs(collate_sources([np.zeros((2, network.feature_width), np.float32)]))

    def call(self, inputs: Any, training: bool = False) -> Tensor:
        """Returns float32 logits `[batch, steps, classes]` for a batch of `dataset`."""
        hidden, _ = self.network(inputs["source"], None, inputs["padding_mask"], training=training)
        return ops.cast(self.head(hidden), "float32")

    def features(self, sound: AudioInput) -> Floats:
        """Returns the features `[steps, features]` of an audio file or a `tf_nlm.data.Sound`."""
        return extract_audio_features(self.function_cache, self.network, sound)
