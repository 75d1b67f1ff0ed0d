"""Exports for TF Serving."""

from tf_nlm.serving.deployment import instructions
from tf_nlm.serving.saved_model import export
from tf_nlm.serving.signatures.base import TaskSignatures
from tf_nlm.serving.signatures.embedder import EmbedderSignatures
from tf_nlm.serving.status import attach_status

__all__ = ["EmbedderSignatures", "TaskSignatures", "attach_status", "export", "instructions"]
