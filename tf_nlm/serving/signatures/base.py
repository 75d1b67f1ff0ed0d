"""Base classes of signatures. The first axis of every input and output is the batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_nlm.common.validation import check_positive
from tf_nlm.serving.status import NOT_UTF8, STATUS_OK, Outputs, attach_status
from tf_nlm.serving.tokenizers import GraphTokenizer, create_graph_tokenizer
from tf_nlm.serving.warm_up import Requests

if TYPE_CHECKING:
    from tf_nlm.tasks import NetworkTask

MAX_TEXT_BYTES = 2**18

Methods = dict[str, Callable[..., Outputs]]


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `export`."""

    candidates: int
    max_results: int
    max_text_bytes: int
    truncation: bool
    generation_options: dict[str, Any]

    def __post_init__(self) -> None:
        check_positive(
            candidates=self.candidates,
            max_results=self.max_results,
            max_text_bytes=self.max_text_bytes,
        )


class Signatures(tf.Module):
    """The `tf.Module` that is exported. A subclass defines `get_methods`."""

    supports_truncation = False
    supports_generation = False
    sample_text = "The company said"

    def __init__(self, options: ExportOptions) -> None:
        super().__init__()
        self.options = options

    def get_methods(self) -> Methods:
        """Returns the method of each signature, by name. Each argument is a vector of strings."""
        raise NotImplementedError

    def create_warm_up_requests(self) -> Requests:
        """Returns one valid request for each signature."""
        return {
            signature: {
                name: self._create_sample_input(name)
                for name in inspect.signature(method).parameters
            }
            for signature, method in self.get_methods().items()
        }

    def _create_sample_input(self, input_name: str) -> bytes:
        if input_name == "audio":
            return bytes(tf.audio.encode_wav(tf.zeros([16_000, 1]), 16_000).numpy())
        if input_name == "image":
            return bytes(tf.io.encode_jpeg(tf.zeros([64, 64, 3], tf.uint8)).numpy())
        return self.sample_text.encode()

    def validate_text(self, text: Any) -> tuple[Any, Any]:
        """Checks the size and encoding of each text.

        Args:
            text: A vector of strings.

        Returns:
            The texts and their statuses. An invalid row is emptied, so that no op fails on it.
        """
        max_bytes = self.options.max_text_bytes
        is_within_limit = tf.strings.length(text) <= min(max_bytes, tf.int32.max)
        text = tf.where(is_within_limit, text, "")
        is_utf8 = tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace") == text
        status = tf.where(
            is_within_limit,
            tf.where(is_utf8, STATUS_OK, NOT_UTF8),
            f"longer than {max_bytes} bytes",
        )
        return tf.where(is_utf8, text, ""), status

    def pad_results(self, status: Any, noun: str, **results: Any) -> Outputs:
        """Pads ragged results to `max_results` columns.

        The width is fixed because a server that splits a batch concatenates the outputs.

        Args:
            status: The status of each row.
            noun: The plural name of the results, for the status of a row with too many.
            results: Ragged tensors with equal row lengths.

        Returns:
            The padded results, with each row's `count` and `status`.
        """
        width = self.options.max_results
        count = tf.cast(next(iter(results.values())).row_lengths(), tf.int32)
        status = tf.where(
            (count <= width) | (status != STATUS_OK), status, f"more than {width} {noun}"
        )
        padded = {name: values.to_tensor(shape=[None, width]) for name, values in results.items()}
        return attach_status(status, count=count, **padded)

    def trace_signatures(self) -> dict[str, Any]:
        """Returns a `tf.function` for each of `get_methods`."""

        def trace(method: Callable[..., Outputs]) -> Any:
            names = inspect.signature(method).parameters
            specs = [tf.TensorSpec([None], tf.string, name=name) for name in names]
            return tf.function(method, input_signature=specs, autograph=False)

        return {name: trace(method) for name, method in self.get_methods().items()}


class TaskSignatures(Signatures):
    """Adds a task's weights, the task as `model`, and its tokenizer in graph ops.

    Args:
        model: The task to export.
        options: The arguments of `export`.
    """

    tokenizer: GraphTokenizer

    def __init__(self, model: "NetworkTask", options: ExportOptions) -> None:
        super().__init__(options)
        # A closure is not tracked, so TensorFlow does not save the whole task and its optimizer.
        self._model: Callable[[], Any] = lambda: model
        # The session loader restores only objects that the exported module tracks.
        for name, tokenizer in model.get_tokenizers().items():
            setattr(self, name, create_graph_tokenizer(tokenizer))
        self.weights = [weight.value for weight in (*model.network.variables, *model.weights)]

    @property
    def model(self) -> Any:
        """The task that is exported."""
        return self._model()
