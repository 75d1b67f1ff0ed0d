"""The ResNet image encoder."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.validation import check_positive
from tf_nlm.models.network import FeatureNetwork
from tf_nlm.ops.tensors import Tensor


class Convolution(keras.layers.Layer):
    """A convolution with symmetric padding at any stride, unlike Keras's `"same"`."""

    def __init__(self, filters: int, size: int, stride: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.size = size
        self.stride = stride

    def build(self, x_shape: Sequence[int | None]) -> None:
        shape = (self.size, self.size, x_shape[-1], self.filters)
        self.kernel = self.add_weight(shape, "zeros", name="kernel")
        self.bias = self.add_weight(shape[-1:], "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        padding = "same" if self.stride == 1 else "valid"
        if padding == "valid":
            x = _pad_images(x, self.size // 2)
        return ops.conv(x, self.kernel, self.stride, padding, "channels_last") + self.bias


class ResidualBlock(keras.layers.Layer):
    def __init__(
        self, width: int, stride: int, bottleneck: bool, projects: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        basic = [(width, 3, stride), (width, 3, 1)]
        shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else basic
        policy = self.dtype_policy
        self.convolutions = [Convolution(*shape, dtype=policy) for shape in shapes]
        self.shortcut = Convolution(shapes[-1][0], 1, stride, dtype=policy) if projects else None

    def build(self, x_shape: Sequence[int | None]) -> None:
        """Does nothing: the sublayers are built on their first call."""

    def call(self, x: Tensor) -> Tensor:
        residual = self.convolutions[0](x)
        for convolution in self.convolutions[1:]:
            residual = convolution(ops.relu(residual))
        return ops.relu(residual + (x if self.shortcut is None else self.shortcut(x)))


@keras.saving.register_keras_serializable("tf_nlm")
class ResNet(FeatureNetwork):
    """He et al. (2016), "Deep Residual Learning for Image Recognition", without its classifier.

    It holds weights that `tf_nlm.zoo.load` imports and is never trained, so each batch
    normalization is folded into the preceding convolution. The defaults are ResNet-18.

    Args:
        depths: The number of blocks in each stage.
        bottleneck: Whether a block has three convolutions (ResNet-50 and larger) instead of two.
        width: The number of channels in the first stage. Each later stage doubles it.
        image_size: The side length of the square to which images are resized.
        grid: Whether to return a vector per 32 x 32 pixel region (Xu et al. 2015) instead of their
            mean (Vinyals et al. 2015).
        mean, deviation: The RGB mean and standard deviation of the training images, in [0, 1].
    """

    modality = "image"

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        bottleneck: bool = False,
        width: int = 64,
        image_size: int = 224,
        grid: bool = True,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        deviation: Sequence[float] = (0.229, 0.224, 0.225),
        **kwargs: Any,
    ) -> None:
        check_positive(width=width, image_size=image_size, depths=min(depths))
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.image_size = image_size
        self.grid = grid
        self.mean, self.deviation = (np.array(x, np.float32) * 255 for x in (mean, deviation))
        self.stem = Convolution(width, 7, 2, dtype=policy)
        self.blocks = [
            ResidualBlock(
                width * 2**stage,
                stride=2 if stage and not index else 1,
                bottleneck=bottleneck,
                projects=not index and (bottleneck or stage > 0),
                dtype=policy,
            )
            for stage, depth in enumerate(depths)
            for index in range(depth)
        ]
        self.feature_width = self.features(ops.zeros((1, 32, 32, 3))).shape[-1]
        self.freeze()

    def resize_image(self, image: Tensor) -> Tensor:
        """Resizes `image [height, width, 3]`, with values in [0, 255], for `features`."""
        size = (self.image_size, self.image_size)
        return ops.image.resize(
            ops.cast(image, "float32"), size, "bicubic", True, data_format="channels_last"
        )

    def features(self, images: Tensor) -> Tensor:
        """Maps `[batch, size, size, 3]` to `[batch, regions, feature_width]`, row by row."""
        x = ops.relu(self.stem((images - self.mean) / self.deviation))
        x = ops.max_pool(_pad_images(x, 1), 3, 2, data_format="channels_last")
        for block in self.blocks:
            x = block(x)
        regions = ops.reshape(ops.cast(x, "float32"), (-1, x.shape[1] * x.shape[2], x.shape[3]))
        return regions if self.grid else ops.mean(regions, axis=1, keepdims=True)

    def call(
        self, features: Tensor, padding_mask: Tensor, segments: Tensor, training: bool = False
    ) -> Tensor:
        return features


def _pad_images(x: Tensor, padding_size: int) -> Tensor:
    return (
        ops.pad(x, [(0, 0), (padding_size, padding_size), (padding_size, padding_size), (0, 0)])
        if padding_size
        else x
    )
