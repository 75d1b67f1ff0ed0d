"""`predict` on a task's `dataset`, whose rows may be shuffled, padded or windows of an example."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray

from tf_nlm.data.batches import Batch
from tf_nlm.data.keras_datasets import NumpyBatches

ROW_METADATA = "row_metadata"
"""The input that holds a `RowMetadata` for each row. It is not passed to the network."""


class RowMetadata(NamedTuple):
    example_index: int
    row_index: int
    """Orders the rows of one example."""
    size: int
    """The unpadded length of the row's output; or, if that has no time axis, the row's weight."""


def add_row_metadata(batch: Batch, metadata: Sequence[RowMetadata]) -> Batch:
    inputs, labels = batch
    return inputs | {ROW_METADATA: np.array(metadata, np.int32)}, labels


def has_row_metadata(data: Any) -> bool:
    element = data[0] if isinstance(data, NumpyBatches) else getattr(data, "element_spec", None)
    inputs = keras.utils.unpack_x_y_sample_weight(element)[0]
    return isinstance(inputs, dict) and ROW_METADATA in inputs


def predict_examples(
    model: Any,
    dataset: Any,
    batch_size: int | None = None,
    verbose: Any = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> NDArray[Any]:
    """Returns one output for each example, in input order. The arguments are those of `predict`.

    An example's windows are averaged, or concatenated along their time axis and zero-padded.
    """
    callbacks = keras.callbacks.CallbackList(
        callbacks, add_progbar=verbose != 0, model=model, verbose=verbose, epochs=1, steps=steps
    )
    rows: list[tuple[RowMetadata, NDArray[Any]]] = []
    callbacks.on_predict_begin()
    for step, batch in enumerate(itertools.islice(dataset, steps)):
        callbacks.on_predict_batch_begin(step)
        inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
        inputs = {name: np.asarray(values) for name, values in inputs.items()}
        metadata = map(RowMetadata._make, inputs.pop(ROW_METADATA).tolist())
        outputs = model.run_traced(model.call, inputs)
        rows += zip(metadata, outputs, strict=True)
        callbacks.on_predict_batch_end(step, {"outputs": outputs})
    callbacks.on_predict_end()

    rows.sort(key=lambda row: row[0])
    groups = itertools.groupby(rows, lambda row: row[0].example_index)
    examples = [_merge_rows(list(group)) for _, group in groups]
    merged = np.zeros((len(examples), *max(x.shape for x in examples)), examples[0].dtype)
    for target, example in zip(merged, examples, strict=True):
        target[: len(example)] = example
    return merged


def _merge_rows(rows: list[tuple[RowMetadata, NDArray[Any]]]) -> NDArray[Any]:
    if rows[0][1].ndim > 1:
        return np.concatenate([output[: metadata.size] for metadata, output in rows])
    weights = np.array([metadata.size for metadata, _ in rows], np.float32)
    return np.asarray(np.average([output for _, output in rows], axis=0, weights=weights))
