"""The native attention op and its gradient."""

from typing import Any

import tensorflow as tf

from tf_nlm.ops import library
from tf_nlm.ops.tensors import Tensor


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_bias: Tensor,
    is_causal: bool,
    dropout_rate: float,
    seed: Tensor,
) -> Tensor:
    """Runs the attention kernel. `custom_ops/attention.h` documents the shapes."""
    return library.load().ops.tf_nlm_attention(
        queries, keys, values, key_bias, seed, is_causal, dropout_rate
    )


@tf.RegisterGradient("TfNlmAttention")
def _compute_attention_gradients(op: Any, grad_outputs: Tensor) -> list[Tensor | None]:
    options = op.get_attr("is_causal"), op.get_attr("dropout")
    gradients = library.load().ops.tf_nlm_attention_grad(*op.inputs, grad_outputs, *options)
    return [*gradients, None, None]
