"""The signatures of a `LanguageModel`."""

import math
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.serving.bucketing import map_length_buckets
from tf_nlm.serving.signatures.base import ExportOptions, Methods, TaskSignatures
from tf_nlm.serving.status import Outputs, attach_status, enforce_max_length

if TYPE_CHECKING:
    from tf_nlm.tasks import LanguageModel


class LanguageModelSignatures(TaskSignatures):
    supports_generation = True

    def __init__(self, model: "LanguageModel", options: ExportOptions) -> None:
        config = model.create_generation_config(**options.generation_options)
        if model.get_max_prompt_length(config.max_new_tokens) < 1:
            raise ValueError(
                f"`max_new_tokens`={config.max_new_tokens} leaves no room for a prompt in the "
                f"model's context of {model.max_length}"
            )
        super().__init__(model, options)
        self._config = config

    def get_methods(self) -> Methods:
        return {
            "serving_default": self._score,
            "next_token": self._predict_next_token,
            "generate": self._generate,
        }

    def _score(self, text: Any) -> Outputs:
        ids, status = self._encode(text, math.inf)
        log_prob, oov = map_length_buckets(
            lambda indices: self.model.runner.score(*self._collate(ids, indices)),
            ids.row_lengths() + 2,
        )
        token_counts = tf.cast(ids.row_lengths(), tf.int32) + 1
        return attach_status(status, log_prob=log_prob, tokens=token_counts, oov=oov)

    def _predict_next_token(self, text: Any) -> Outputs:
        ids, status = self._encode(text, self.model.get_max_prompt_length(1))
        candidate_count = min(self.options.candidates, self.model.tokenizer.vocabulary_size)

        def select_top_k(indices: Any) -> Any:
            log_probs = self.model.runner.compute_next_log_probs(*self._collate(ids, indices))
            return tuple(tf.math.top_k(log_probs, candidate_count))

        log_probs, top_ids = self._map_prompts(
            select_top_k, ids, GenerationConfig(max_new_tokens=1)
        )
        tokens = tf.gather(self.tokenizer.vocabulary, top_ids)
        return attach_status(status, tokens=tokens, log_probs=log_probs)

    def _generate(self, text: Any) -> Outputs:
        config = self._config
        runner = self.model.runner
        ids, status = self._encode(text, self.model.get_max_prompt_length(config.max_new_tokens))

        def generate(indices: Any) -> Any:
            shape = [tf.size(indices), config.max_new_tokens]
            if config.is_sampling and config.seed is not None:
                # Each row gets the samples that it would get in a batch of one.
                uniform_samples = tf.broadcast_to(config.sample_uniform(1), shape)
            else:
                uniform_samples = tf.random.uniform(shape)
            return runner.run_decoding_loop(*self._collate(ids, indices), uniform_samples, config)

        tokens = self._map_prompts(generate, ids, config)
        is_printed = tf.reduce_all(tokens[..., None] != runner.unprinted_ids, -1)
        return attach_status(
            status, text=self.tokenizer.decode(tf.ragged.boolean_mask(tokens, is_printed))
        )

    def _encode(self, text: Any, max_tokens: float) -> tuple[Any, Any]:
        text, status = self.validate_text(text)
        return enforce_max_length(
            self.tokenizer.encode_without_special_tokens(text), status, max_tokens
        )

    def _map_prompts(self, function: Any, ids: Any, config: GenerationConfig) -> Any:
        lengths = ids.row_lengths() + 2 + config.max_new_tokens
        return map_length_buckets(function, lengths, *self.model.get_generation_limits(config))

    def _collate(self, ids: Any, indices: Any) -> tuple[Any, Any]:
        """Returns the rows at `indices`, with `eos_id` on both sides, and their lengths."""
        rows = tf.gather(ids, indices)
        eos_id = self.model.tokenizer.eos_id
        padded = tf.pad(rows.to_tensor(eos_id), [[0, 0], [1, 1]], constant_values=eos_id)
        return padded, tf.cast(rows.row_lengths(), tf.int32)
