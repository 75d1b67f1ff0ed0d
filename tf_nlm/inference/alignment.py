"""A decoder's cross-attention weights, and their plots."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Stops matplotlib from parsing dollar signs in a token as math.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_TICK_LABELS = 80
PANELS_PER_ROW = 5


@dataclass(frozen=True)
class Alignment:
    """The attention weights between a generated text and its source.

    Attributes:
        source: A label for each source position: a token, an audio step's start time in seconds,
            or the row and column of an image cell.
        target: The generated tokens, including the end token.
        weights: `[target, source]`. Each row sums to 1.
        image: The source image, if the source is one.
    """

    source: list[str]
    target: list[str]
    weights: NDArray[np.float32]
    image: NDArray[np.uint8] | None = None

    def plot(self) -> "Figure":
        """Returns a heatmap or, for an image, one attention overlay for each target token."""
        return self._plot_heatmap() if self.image is None else self._plot_overlays(self.image)

    def _plot_heatmap(self) -> "Figure":
        from matplotlib.figure import Figure

        rows, columns = (range(0, n, math.ceil(n / MAX_TICK_LABELS)) for n in self.weights.shape)
        figure = Figure((3 + 0.25 * len(columns), 2 + 0.25 * len(rows)), layout="constrained")
        axes = figure.subplots()
        heatmap = axes.imshow(self.weights, cmap="Blues", vmin=0, aspect="auto")
        axes.set_xticks(columns, self.source[:: columns.step], rotation=90, **_PLAIN_TEXT)
        axes.set_yticks(rows, self.target[:: rows.step], **_PLAIN_TEXT)
        axes.set(xlabel="source", ylabel="target")
        figure.colorbar(heatmap, label="attention weight")
        return figure

    def _plot_overlays(self, image: NDArray[np.uint8]) -> "Figure":
        from matplotlib.figure import Figure

        row_count = math.ceil(len(self.target) / PANELS_PER_ROW)
        grid_size = math.isqrt(len(self.source))
        figure = Figure((2 * PANELS_PER_ROW, 2.2 * row_count), layout="constrained")
        extent = (0, 1, 0, 1)
        for panel_number, (token, weights) in enumerate(
            zip(self.target, self.weights, strict=True), 1
        ):
            axes = figure.add_subplot(row_count, PANELS_PER_ROW, panel_number)
            overlay = np.zeros((grid_size, grid_size, 4))
            overlay[..., 3] = 0.85 * (1 - weights / weights.max()).reshape(grid_size, grid_size)
            axes.imshow(image, extent=extent)
            axes.imshow(overlay, extent=extent, interpolation="bicubic")
            axes.set_title(token, **_PLAIN_TEXT)
            axes.set_axis_off()
        return figure
