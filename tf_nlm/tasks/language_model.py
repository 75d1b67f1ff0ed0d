"""Causal language modeling: training, evaluation, scoring and generation."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from tf_nlm.common.types import Ids
from tf_nlm.common.validation import validate_text, validate_text_list
from tf_nlm.data.batches import MAX_BATCH_TOKENS, collate_sentences
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.data.keras_datasets import create_bptt_dataset, get_bptt_batch_size
from tf_nlm.data.stream import TokenStream
from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.distribute import collectives
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.inference.causal_lm import BATCH_SIGNATURE, CausalLMRunner
from tf_nlm.layers.embedding import VocabularyHead
from tf_nlm.metrics.monitor import PERPLEXITY
from tf_nlm.metrics.perplexity import Evaluation, LogProbs, measure_perplexity
from tf_nlm.models.causal import CausalNetwork
from tf_nlm.ops.tensors import Tensor
from tf_nlm.tasks.fused_loss import FusedLossMixin
from tf_nlm.tasks.state_buffer import RecurrentStateBuffer
from tf_nlm.tasks.text_task import TextTask
from tf_nlm.text.tokenizer import Tokenizer

MAX_BATCH_SIZE = 512
"""Sentences per inference batch. Each has a state, which for a Transformer is large."""
SCORE_BATCH_COUNT = 8
MIN_BATCH_TOKENS = 512


@keras.saving.register_keras_serializable("tf_nlm")
class LanguageModel(FusedLossMixin, TextTask):
    """Predicts the next token.

    Calling it on ids `[batch, time]` returns logits `[batch, time, vocabulary]`, starting from the
    initial state.

    Args:
        network: A `tf_nlm.models.CausalNetwork`, such as `tf_nlm.models.RNN`.
        tokenizer: Sets the vocabulary, and is saved with the model.
        gradient: `"exact"` or `"sampled"`, as in `tf_nlm.ops.linear_cross_entropy`.
        end_ids: The ids that end a generation. Defaults to the tokenizer's `eos_id`.
        suppressed_ids: Ids that are never generated.
        generation_defaults: A JSON object of defaults for the options of `generate`.

    Raises:
        TypeError: If `network` is not a `CausalNetwork`.

    >>> import tf_nlm
    >>> lines = ["the cat sat", "the dog sat"]
    >>> lm = LanguageModel(tf_nlm.models.RNN(width=16), tf_nlm.text.WordTokenizer.train(lines))
    >>> lm.compile(optimizer=keras.optimizers.Adam(0.05))
    >>> _ = lm.fit(lm.dataset(lines * 50, batch_size=4, sequence_length=8), epochs=3, verbose=0)
    >>> lm.generate(["the cat"])
    ['sat']
    """

    example_type = str
    monitor = PERPLEXITY

    network: CausalNetwork

    def __init__(
        self,
        network: CausalNetwork,
        tokenizer: Tokenizer,
        gradient: str = "exact",
        end_ids: Sequence[int] = (),
        suppressed_ids: Sequence[int] = (),
        generation_defaults: str = "{}",
        **kwargs: Any,
    ) -> None:
        if not isinstance(network, CausalNetwork):
            raise TypeError(f"network must be a tf_nlm.models.CausalNetwork, not {network!r}")
        super().__init__(gradient, network=network, tokenizer=tokenizer, **kwargs)
        # Rejects ids outside the vocabulary.
        tokenizer.convert_ids_to_tokens([*end_ids, *suppressed_ids])
        self.end_ids = tuple(map(int, end_ids))
        self.suppressed_ids = tuple(map(int, suppressed_ids))
        self.generation_defaults = generation_defaults
        self.create_generation_config()  # Rejects invalid defaults.
        self._state_buffer = self._create_state_buffer(rows=1)
        self.build((None, None))
        self(np.zeros((1, 1), np.int32))  # Keras exports only a model that has been called.

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.language_model import LanguageModelSignatures

        return LanguageModelSignatures

    @property
    def input_dtype(self) -> str:
        """The dtype of the input ids."""
        return "int32"

    @property
    def head(self) -> VocabularyHead:
        """The network's vocabulary projection."""
        head: VocabularyHead = self.network.head
        return head

    def get_task_config(self) -> dict[str, Any]:
        return {
            "gradient": self.gradient,
            "end_ids": list(self.end_ids),
            "suppressed_ids": list(self.suppressed_ids),
            "generation_defaults": self.generation_defaults,
        }

    @property
    def runner(self) -> CausalLMRunner:
        """The tensor functions that the Python methods and the exports share."""
        return CausalLMRunner(
            self.network, self.tokenizer, self.function_cache, self.end_ids, self.suppressed_ids
        )

    def get_trace_settings(self) -> Hashable:
        return super().get_trace_settings(), tuple(self.end_ids), tuple(self.suppressed_ids)

    # ---- Training ----

    def adapt(self, lines: Iterable[str]) -> None:
        """Estimates a new network's count statistics from `lines`: unigrams, topics or n-grams."""
        self.adapt_to_ids(self.tokenizer.spool(lines))

    def adapt_to_ids(self, stream: TokenStream) -> None:
        """Runs `adapt` on a `stream` that is already tokenized."""
        self.network.adapt(stream, self.tokenizer.eos_id)
        self._clear_function_cache()

    def dataset(self, lines: Iterable[str], batch_size: int = 32, sequence_length: int = 35) -> Any:
        """Creates a dataset for `fit` and `evaluate` from a token stream.

        The stream is split into `batch_size` rows, and each row into windows. A window continues
        from the state of the preceding one, unless the network has a `max_length`. Every token is
        predicted once.

        Args:
            lines: The text, one string per line.
            batch_size: The number of rows.
            sequence_length: The number of tokens in a window.

        Returns:
            A `tf.data.Dataset` of `({"ids": ..., "window": ...}, next_ids)`, padded with
            `tf_nlm.ops.IGNORE`. On other Keras backends, a `keras.utils.PyDataset` of NumPy arrays.

        Raises:
            ValueError: If the text is empty, or `sequence_length` is too long for the network.
        """
        self.network.check_length(sequence_length)
        stream = self.tokenizer.spool(lines)
        dataset = create_bptt_dataset(
            BpttBatches(stream, self.tokenizer.eos_id, batch_size, sequence_length)
        )
        self.make_room_for(dataset)
        return dataset

    def make_room_for(self, *datasets: Any) -> None:
        """Grows the recurrent state buffer to the largest batch size in `datasets`.

        `dataset`, `fit` and `evaluate` call this. Call it before `train_on_batch` on a dataset that
        another model created.
        """
        batch_size = max(map(get_bptt_batch_size, datasets))
        if batch_size > self._state_buffer.rows:
            self._state_buffer = self._create_state_buffer(batch_size)
            self._clear_function_cache()

    def _create_state_buffer(self, rows: int) -> RecurrentStateBuffer:
        state = [] if self.network.max_length else self.network.initial_state(1)
        with collectives.get_scope(self):
            return RecurrentStateBuffer(state, rows)

    def _clear_function_cache(self) -> None:
        """Discards traced functions, which capture the variables that existed when traced."""
        self.function_cache.clear()
        self.predict_function = None
        if self.compiled:  # Rebuilt, not just cleared: a callback may call this during `fit`.
            self.make_train_function(force=True)
            self.make_test_function(force=True)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `keras.Model.fit` does, keeping recurrent state between consecutive windows.

        Raises:
            ValueError: If the network is an n-gram model. Use `adapt` instead.
        """
        if not self.network.has_hidden_states:
            raise ValueError(
                "an n-gram model is estimated from counts: call lm.adapt(lines), not fit"
            )
        self.make_room_for(x, kwargs.get("validation_data"))
        return super().fit(x, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.make_room_for(x)
        return super().evaluate(x, *args, **kwargs)

    def _run_fused_step(self, step: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not collectives.get_replica_context() or not isinstance(args[0][0], dict):
            return super()._run_fused_step(step, args)
        ((inputs, *labels),) = args
        rows = collectives.get_replica_row_indices(ops.shape(inputs["window"])[0])
        logs = super()._run_fused_step(step, (({**inputs, "rows": rows}, *labels),))
        self._state_buffer.synchronize_replicas(rows)
        return logs

    def compute_hidden_states(self, inputs: Any, training: bool) -> Tensor:
        is_windowed = isinstance(inputs, dict)
        ids = _validate_ids(inputs["ids"] if is_windowed else inputs)
        state = self.network.initial_state(ops.shape(ids)[0])
        if self.network.max_length or not (is_windowed and self.is_in_fused_step):
            return self.network(ids, state, training=training)[0]
        rows = inputs.get("rows", ops.arange(ops.shape(ids)[0]))
        state = self._state_buffer.read(rows, inputs["window"], state)
        hidden, state = self.network(ids, state, training=training)
        self._state_buffer.write(rows, inputs["window"], state)
        return hidden

    @property
    def variables(self) -> list[keras.Variable]:
        """All variables. Like dropout seeds, the state buffer is included but is not a weight."""
        return [*super().variables, *self._state_buffer.variables]

    def reset_metrics(self) -> None:
        """Resets the metrics and the state buffer. Keras calls this per epoch and evaluation."""
        super().reset_metrics()
        self._state_buffer.reset()

    # ---- Text ----

    def log_probs(self, stream: Ids) -> LogProbs:
        """Returns the natural-log probability of each id, given the preceding ids."""
        return -np.concatenate(list(self._iterate_stream_losses(stream)))

    def perplexity(self, lines: Iterable[str]) -> float:
        """Returns exp(total loss / total tokens) of `lines` as one token stream.

        Unknown words count as `<unk>`.
        """
        return self.measure(lines).perplexity

    def measure(self, lines: Iterable[str]) -> Evaluation:
        """Returns `perplexity` and its counts. A line end is a token; blank lines are skipped."""
        return measure_perplexity(self.tokenizer, self._compute_total_loss, lines)

    def _compute_total_loss(self, stream: TokenStream) -> float:
        return sum(
            float(losses.sum(dtype=np.float64)) for losses in self._iterate_stream_losses(stream)
        )

    def _iterate_stream_losses(self, stream: TokenStream) -> Iterator[LogProbs]:
        return (
            ops.convert_to_numpy(losses[0])
            for losses, _ in self.runner.compute_stream_losses(stream)
        )

    def score(self, texts: Iterable[str]) -> NDArray[np.float32]:
        """Computes the natural-log probability of each text as one sentence, with its end token.

        An unknown word gets the probability of `<unk>` divided by the vocabulary size, so that
        out-of-vocabulary text does not outrank valid text.

        Args:
            texts: Strings, scored independently.

        Returns:
            A float32 array `[texts]`.
        """
        sentences = [
            self.tokenizer.encode_without_special_tokens(validate_text(text))
            for text in validate_text_list(texts)
        ]
        score = self.function_cache.get_function("score", self.runner.score, BATCH_SIGNATURE)

        def score_batch(batch: list[list[int]]) -> Any:
            return ops.convert_to_numpy(score(*collate_sentences(batch, self.tokenizer.eos_id))[0])

        # Several length-sorted batches keep the padding low even for a few sentences.
        mean_tokens = sum(map(len, sentences)) // SCORE_BATCH_COUNT
        max_tokens = int(np.clip(mean_tokens, MIN_BATCH_TOKENS, MAX_BATCH_TOKENS))
        limits = self.get_batch_limits(BatchLimits(MAX_BATCH_SIZE, max_tokens))
        lengths = [len(sentence) + 2 for sentence in sentences]
        return np.array(map_batches(score_batch, sentences, lengths, limits), np.float32)

    def create_generation_config(self, **options: Any) -> GenerationConfig:
        """Returns the options of `generate`, validated and merged with `generation_defaults`."""
        return GenerationConfig.from_options(options, json.loads(self.generation_defaults))

    def get_generation_limits(self, search: GenerationConfig) -> BatchLimits:
        """Returns the default batch limits for prompts, counting their new tokens."""
        max_size = max(1, MAX_BATCH_SIZE // search.num_beams)
        if self.network.max_length:  # Its cache holds every token of every beam.
            return BatchLimits(max_size, MAX_BATCH_TOKENS // search.num_beams)
        return BatchLimits(max_size, MAX_BATCH_TOKENS + max_size * search.max_new_tokens)

    def generate(
        self, prompts: Iterable[str], max_new_tokens: int | None = None, **options: Any
    ) -> list[str]:
        """Continues each prompt until an end token.

        Args:
            prompts: Strings.
            max_new_tokens: The maximum number of tokens to generate: 20 unless
                `generation_defaults` sets it.
            **options: See `tf_nlm.decoding.GenerationConfig`. Decoding is greedy unless
                `temperature`, `top_k`, `top_p` or `num_beams` is set.

        Returns:
            The generated text for each prompt, without the prompt.

        Raises:
            ValueError: If an option is invalid, or a prompt and its new tokens exceed the context.
        """
        config = self.create_generation_config(max_new_tokens=max_new_tokens, **options)
        sentences = self._encode_prompts(prompts, config.max_new_tokens)
        runner, uniform_samples = self.runner, config.sample_uniform(len(sentences))

        def generate_batch(indices: list[int]) -> list[str]:
            ids, lengths = collate_sentences([sentences[i] for i in indices], self.tokenizer.eos_id)
            generated = runner.generate_ids(ids, lengths, uniform_samples[indices], config)
            is_printed = ~np.isin(generated, runner.unprinted_ids)
            rows = zip(generated, is_printed, strict=True)
            return [self.tokenizer.decode(tokens[mask]) for tokens, mask in rows]

        lengths = [len(sentence) + 2 + config.max_new_tokens for sentence in sentences]
        limits = self.get_batch_limits(self.get_generation_limits(config))
        return map_batches(generate_batch, range(len(sentences)), lengths, limits)

    def stream(
        self, prompt: str, max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[str]:
        """Generates a continuation of one `prompt` incrementally. See `generate` for the options.

        Returns:
            An iterator of text chunks that concatenate to the result of `generate`. Beam search,
            word-level tokenizers and networks with no `max_length` yield a single chunk.
        """
        config = self.create_generation_config(max_new_tokens=max_new_tokens, **options)
        if config.num_beams > 1 or not self.network.max_length:
            return iter(self.generate([prompt], max_new_tokens, **options))
        sentences = self._encode_prompts([prompt], config.max_new_tokens)
        ids, lengths = collate_sentences(sentences, self.tokenizer.eos_id)
        return self.tokenizer.decode_stream(self.runner.stream_ids(ids, lengths, config))

    def get_max_prompt_length(self, max_new_tokens: int) -> float:
        """Returns the maximum number of prompt tokens that fits together with `max_new_tokens`."""
        # The last new token is never an input, so it needs no position.
        reserved_length = max(max_new_tokens, 1) - 1 + self.runner.has_prompt_start_token
        return (self.network.max_length or math.inf) - reserved_length

    def _encode_prompts(self, prompts: Iterable[str], max_new_tokens: int) -> list[list[int]]:
        sentences = [
            self.tokenizer.encode_without_special_tokens(validate_text(prompt))
            for prompt in validate_text_list(prompts)
        ]
        for index, sentence in enumerate(sentences):
            length = max(len(sentence), not self.runner.has_prompt_start_token)
            if length > self.get_max_prompt_length(max_new_tokens):
                raise ValueError(
                    f"the {len(sentence)} tokens of prompt {index} and {max_new_tokens} new ones "
                    f"do not fit in the model's context of {self.network.max_length}"
                )
        return sentences


def _validate_ids(ids: Tensor) -> Tensor:
    dtype = keras.backend.standardize_dtype(ids.dtype)
    if len(ids.shape) != 2 or ids.shape[1] == 0 or not keras.backend.is_int_dtype(dtype):
        raise ValueError(
            f"a language model takes integer ids of shape [batch, time], not {dtype} of shape "
            f"{tuple(ids.shape)}; lm.dataset and lm.tokenizer.encode make them from text"
        )
    return ids if dtype == "int64" else ops.cast(ids, "int32")
