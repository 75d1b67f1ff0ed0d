"""A two-dimensional PCA plot of selected words."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from tf_nlm.common.types import Floats


def plot_words(words: list[str], vectors: Floats) -> Figure:
    if len(words) < 2 or vectors.shape[1] < 2:
        raise ValueError(
            f"a plot needs at least 2 `words` of width at least 2; received shape {vectors.shape}"
        )
    centered = vectors - vectors.mean(axis=0)
    principal_axes = np.linalg.svd(centered, full_matrices=False).Vh[:2]
    points = centered @ principal_axes.T
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=14)
    neighbor_indices = KDTree(points).query(points, [2])[1][:, 0]
    text_options: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$" is literal text.
    for word, point, neighbor in zip(words, points, points[neighbor_indices], strict=True):
        # The label is on the side opposite the nearest neighbor.
        alignment, offset = ("bottom", 3) if point[1] >= neighbor[1] else ("top", -4)
        axes.annotate(
            word,
            point,
            (0, offset),
            textcoords="offset points",
            ha="center",
            va=alignment,
            **text_options,
        )
    variance_ratios = np.sum(points**2, axis=0) / max(np.sum(centered**2), 1e-30)
    axes.set_xlabel(f"first principal axis, {variance_ratios[0]:.0%} of the variance")
    axes.set_ylabel(f"second principal axis, {variance_ratios[1]:.0%}")
    axes.margins(0.12)
    axes.set_aspect("equal", adjustable="datalim")
    return figure
