"""The signatures of an `Embedder`, and the base class of the other encoder tasks."""

from typing import Any

from tf_nlm.serving.signatures.base import Methods, TaskSignatures
from tf_nlm.serving.status import Outputs, attach_status
from tf_nlm.serving.windows import Windows


class EmbedderSignatures(TaskSignatures):
    """Exports `embed`. A subclass can average another tensor function over `create_windows`."""

    supports_truncation = True

    def get_methods(self) -> Methods:
        return {"serving_default": self._embed}

    def _embed(self, text: Any) -> Outputs:
        text, status = self.validate_text(text)
        vectors = self.create_windows(text).average(self.model.compute_text_embeddings)
        return attach_status(status, embedding=self.model.finalize_embeddings(vectors))

    def create_windows(self, *texts: Any) -> Windows:
        """Tokenizes a batch into the model's windows.

        Args:
            texts: One vector of strings, or two for pairs.

        Returns:
            The windows, whose `average` method pools a function's results by text.
        """
        return Windows(self._create_packer(), *map(self.tokenizer.encode_for_encoder, texts))

    def _create_packer(self) -> Any:
        return self.model.create_packer(self.options.truncation)
