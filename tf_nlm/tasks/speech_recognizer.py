"""Speech recognition with connectionist temporal classification (CTC)."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras import ops

from tf_nlm.common.types import IGNORE
from tf_nlm.common.validation import check_equal_lengths, check_option_names, validate_text_list
from tf_nlm.data.batches import Batch, BatchGenerator, create_shuffled_batches
from tf_nlm.data.examples import Pair
from tf_nlm.data.keras_datasets import create_dataset
from tf_nlm.data.media import AudioInput
from tf_nlm.decoding.config import GenerationConfig
from tf_nlm.decoding.ctc import compute_ctc_losses, count_min_steps, decode_ctc
from tf_nlm.distribute import collectives
from tf_nlm.inference.batching import BatchLimits, map_batches
from tf_nlm.inference.prediction import RowMetadata, add_row_metadata
from tf_nlm.metrics.generation import ErrorRates, compute_error_rates
from tf_nlm.models.audio_rnn import AudioRNN
from tf_nlm.ops.tensors import Tensor
from tf_nlm.preprocessing.features import (
    AUDIO_SORT_BUFFER_SIZE,
    MAX_AUDIO_BATCH_STEPS,
    collate_sources,
    format_source_name,
    iterate_chunks,
    validate_source_list,
)
from tf_nlm.preprocessing.joined_audio import create_joined_batches, join_recordings
from tf_nlm.preprocessing.packing import pad_sequences
from tf_nlm.preprocessing.sources import normalize_whitespace
from tf_nlm.tasks.audio_task import AudioTask
from tf_nlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tf_nlm.training.recipe import TrainingConfig


@keras.saving.register_keras_serializable("tf_nlm")
class SpeechRecognizer(AudioTask):
    """Transcribes speech with CTC.

    Calling it on a batch of its `dataset` returns logits `[batch, steps, vocabulary]`. The CTC
    blank is the tokenizer's end token, which never occurs in a transcript.

    Args:
        network: A `tf_nlm.models.AudioRNN`.
        tokenizer: Usually a `tf_nlm.text.WordTokenizer` with `conventions="characters"`.
    """

    example_type = Pair

    def __init__(self, network: AudioRNN, tokenizer: Tokenizer, **kwargs: Any) -> None:
        super().__init__(network, tokenizer.vocabulary_size, **kwargs)
        self.tokenizer = tokenizer

    def get_signatures_class(self) -> type:
        from tf_nlm.serving.signatures.speech_recognizer import SpeechRecognizerSignatures

        return SpeechRecognizerSignatures

    def compute_loss(
        self,
        x: Any = None,
        y: Tensor = None,
        y_pred: Tensor = None,
        sample_weight: Tensor | None = None,
        training: bool = True,
    ) -> Tensor:
        """Returns the CTC loss, averaged over the batch."""
        losses = compute_ctc_losses(y, y_pred, x["padding_mask"], self.tokenizer.eos_id)
        losses = losses if sample_weight is None else losses * sample_weight
        return collectives.scale_replica_mean(ops.mean(losses), ops.shape(y)[0])

    def create_batches(self, examples: Iterable[Any], config: "TrainingConfig") -> BatchGenerator:
        create_batches = functools.partial(super().create_batches, config=config)
        return create_joined_batches(create_batches, examples, config.most_joined)

    def prepare_evaluation(
        self, examples: Iterable[Any], config: "TrainingConfig"
    ) -> Iterable[Any]:
        return join_recordings(examples, config.most_joined)

    def dataset(
        self,
        sounds: Iterable[AudioInput],
        transcripts: Iterable[str],
        batch_size: int = 16,
        shuffle: bool = True,
    ) -> Any:
        """Creates a dataset for `fit`, `evaluate` and `predict`.

        Args:
            sounds: Audio files or `tf_nlm.data.Sound` objects.
            transcripts: The text of each recording.
            batch_size: The maximum number of recordings in a batch.
            shuffle: Whether to shuffle and bucket by length.

        Raises:
            ValueError: If the counts differ, or a recording is too short for its transcript.
        """
        return create_dataset(self.create_batch_generator(sounds, transcripts, batch_size), shuffle)

    def create_batch_generator(
        self, sounds: Iterable[AudioInput], transcripts: Iterable[str], batch_size: int
    ) -> BatchGenerator:
        """Returns a function from a random generator, or `None`, to one epoch of `dataset`."""
        sounds = list(validate_source_list(sounds))
        ids = [
            self.tokenizer.encode_without_special_tokens(normalize_whitespace(text))
            for text in validate_text_list(transcripts)
        ]
        check_equal_lengths(sounds, ids, "transcripts")
        features = list(map(self.features, sounds))
        for index, (audio, steps) in enumerate(zip(sounds, map(len, features), strict=True)):
            if steps < (min_steps := count_min_steps(ids[index])):
                raise ValueError(
                    f"{format_source_name(audio, index)} is too short for its transcript: it has "
                    f"{steps} steps, and a CTC alignment needs at least {min_steps}"
                )

        def collate(indices: list[int]) -> Batch:
            batch = (
                collate_sources([features[i] for i in indices]),
                pad_sequences([ids[i] for i in indices], IGNORE),
            )
            return add_row_metadata(batch, [RowMetadata(i, 0, len(features[i])) for i in indices])

        def generate_batches(random: np.random.Generator | None) -> list[Batch]:
            lengths = list(map(len, features))
            return list(map(collate, create_shuffled_batches(lengths, batch_size, random)))

        return generate_batches

    def create_generation_config(self, **options: Any) -> GenerationConfig:
        """Validates the options of `transcribe`: `num_beams` and `skip_unknown`."""
        check_option_names("option of a SpeechRecognizer", options, ("num_beams", "skip_unknown"))
        return GenerationConfig(**options)

    def transcribe(
        self, wav_paths: Iterable[AudioInput], num_beams: int = 1, **options: Any
    ) -> list[str]:
        """Returns the transcript of each recording.

        Args:
            wav_paths: Audio files or `tf_nlm.data.Sound` objects.
            num_beams: The beam width. 1 selects greedy decoding.
            **options: `skip_unknown=False` allows the unknown token, which is otherwise suppressed.
        """
        config = self.create_generation_config(num_beams=num_beams, **options)
        traced_decode = self.function_cache.get_function(
            ("transcribe", config.get_trace_key()),
            functools.partial(self.decode, search=config),
            [((None, None, self.network.feature_width), "float32"), ((None, None), "bool")],
        )

        def transcribe_batch(features: list[Any]) -> list[str]:
            tokens = ops.convert_to_numpy(traced_decode(*collate_sources(features).values()))
            return [self.tokenizer.decode(ids[ids >= 0]) for ids in tokens]

        texts = []
        limits = self.get_batch_limits(BatchLimits(AUDIO_SORT_BUFFER_SIZE, MAX_AUDIO_BATCH_STEPS))
        all_features = map(self.features, validate_source_list(wav_paths))
        for features in iterate_chunks(AUDIO_SORT_BUFFER_SIZE, all_features):
            texts += map_batches(transcribe_batch, features, list(map(len, features)), limits)
        return texts

    def decode(self, source: Tensor, padding_mask: Tensor, search: GenerationConfig) -> Tensor:
        """Returns token ids for a batch of features, as `decode_ctc` does.

        `transcribe` and the export both trace this method.
        """
        logits = self.call({"source": source, "padding_mask": padding_mask})
        suppressed_ids = search.get_suppressed_ids(self.tokenizer.unk_id)
        return decode_ctc(
            logits, padding_mask, self.tokenizer.eos_id, search.num_beams, suppressed_ids
        )

    def measure(
        self, sounds: Iterable[AudioInput], transcripts: Iterable[str], num_beams: int = 1
    ) -> ErrorRates:
        """Returns the word and character error rates of `transcribe` against `transcripts`."""
        sounds = list(validate_source_list(sounds))
        transcripts = list(validate_text_list(transcripts))
        check_equal_lengths(sounds, transcripts, "transcripts")
        references = list(map(self.tokenizer.normalize_text, transcripts))
        return compute_error_rates(self.transcribe(sounds, num_beams), references)
