"""Resumable training from a recipe."""

from tf_nlm.training.cluster import LostWorkerError
from tf_nlm.training.recipe import Recipe, load_recipe
from tf_nlm.training.run import train

__all__ = ["LostWorkerError", "Recipe", "load_recipe", "train"]
