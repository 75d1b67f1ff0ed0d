"""`tf-nlm`, the command-line interface to the Python API."""

from tf_nlm.cli.main import main

__all__ = ["main"]
