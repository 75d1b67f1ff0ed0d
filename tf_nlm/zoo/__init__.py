"""Pretrained models by name, and model directories in the same format."""

from tf_nlm.zoo.loading import load, saved_model
from tf_nlm.zoo.registry import info
from tf_nlm.zoo.registry import names as list
from tf_nlm.zoo.saving import save

__all__ = ["info", "list", "load", "save", "saved_model"]
