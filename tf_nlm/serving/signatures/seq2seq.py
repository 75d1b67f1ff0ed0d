"""The signatures of a `Seq2Seq`, which translates, captions or transcribes."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_nlm.inference.seq2seq import DECODING_COST_TOKENS, get_generation_limits
from tf_nlm.ops.dense import dense
from tf_nlm.preprocessing.features import IMAGE_BATCH_SIZE
from tf_nlm.preprocessing.packing import Packer
from tf_nlm.preprocessing.sources import MAX_AUDIO_SECONDS
from tf_nlm.serving.bucketing import map_length_buckets
from tf_nlm.serving.media import read_image
from tf_nlm.serving.signatures.audio import STATUS_SPEC, Collate, decode_audio_batch
from tf_nlm.serving.signatures.base import ExportOptions, Methods, TaskSignatures
from tf_nlm.serving.signatures.sample_source import choose_sample_source
from tf_nlm.serving.status import STATUS_OK, Outputs, attach_status, enforce_max_length
from tf_nlm.serving.tokenizers.base import apply_rules
from tf_nlm.serving.windows import Windows
from tf_nlm.text.pretokenizers import SENTENCE_SPLIT_RULES, WHITESPACE_RULES

if TYPE_CHECKING:
    from tf_nlm.tasks import Seq2Seq


class Seq2SeqSignatures(TaskSignatures):
    supports_generation = True

    def __init__(self, model: "Seq2Seq", options: ExportOptions) -> None:
        config = model.create_generation_config(**options.generation_options)
        super().__init__(model, options)
        if model.network.modality == "text":
            self.sample_text = choose_sample_source(model)
        self._config = config
        # For a beam's few rows, TensorFlow's matmul is twice as fast with the matrix transposed.
        self.output_kernel = tf.Variable(
            tf.cast(tf.transpose(model.head.table), model.compute_dtype)
        )

    def get_methods(self) -> Methods:
        # `method_name` selects `_translate`, `_caption` or `_transcribe`.
        return {"serving_default": getattr(self, f"_{self.model.preprocessor.method_name}")}

    def _translate(self, text: Any) -> Outputs:
        text, status = self.validate_text(text)
        if not self.model.by_sentence:
            return self._translate_unsplit(apply_rules(WHITESPACE_RULES, text), status)
        text = self._get_source_tokenizer().normalize_text(text)
        sentences = tf.strings.split(apply_rules(SENTENCE_SPLIT_RULES, text), "\n")
        sources, row_ids = sentences.values, sentences.value_rowids()
        pattern = f".*{self.model.preprocessor.known_letter_pattern}.*"
        is_known = tf.strings.regex_full_match(sources, pattern)
        outputs = self._translate_unsplit(
            tf.where(is_known, sources, ""), tf.gather(status, row_ids)
        )
        translations = sentences.with_values(tf.where(is_known, outputs["text"], sources))
        # Each text has at least one sentence, possibly empty, and takes the first error status.
        statuses = sentences.with_values(outputs["status"])
        errors = tf.ragged.boolean_mask(statuses, statuses != STATUS_OK)
        return attach_status(
            errors.to_tensor(STATUS_OK, shape=[None, 1])[:, 0],
            text=apply_rules(
                WHITESPACE_RULES, tf.strings.reduce_join(translations, 1, separator=" ")
            ),
            log_prob=tf.reduce_sum(sentences.with_values(outputs["log_prob"]), 1),
        )

    def _get_source_tokenizer(self) -> Any:
        return vars(self).get("source_tokenizer", self.tokenizer)

    def _translate_unsplit(self, text: Any, status: Any) -> Outputs:
        tokenizer = self._get_source_tokenizer()
        preprocessor = self.model.preprocessor
        packer = Packer(preprocessor.tokenizer, preprocessor.max_length, truncation=False)
        ids, status = enforce_max_length(
            tokenizer.encode_for_encoder(text), status, packer.get_capacity(is_pair=False)
        )
        windows = Windows(packer, ids)  # One for each text, since all of them fit.

        def collate(indices: Any) -> tuple[Any, Any]:
            inputs = windows.collate(indices)
            return inputs["ids"], inputs["padding_mask"]

        return self._generate(collate, windows.lengths, status, is_blank=text == "")

    def _caption(self, image: Any) -> Outputs:
        encoder = self.model.network.encoder

        def compute_features(indices: Any) -> tuple[Any, Any]:
            pixels, status = tf.map_fn(
                lambda data: read_image(data, encoder.resize_image),
                tf.gather(image, indices),
                fn_output_signature=(tf.TensorSpec([encoder.image_size] * 2 + [3]), STATUS_SPEC),
            )
            return encoder.features(pixels), status

        ones = tf.ones_like(image, tf.int32)
        features, status = map_length_buckets(compute_features, ones, max_rows=IMAGE_BATCH_SIZE)

        def collate(indices: Any) -> tuple[Any, Any]:
            source = tf.gather(features, indices)
            return source, tf.ones(tf.shape(source)[:2], tf.bool)

        return self._generate(collate, ones * tf.shape(features)[1], status)

    def _transcribe(self, audio: Any) -> Outputs:
        return self._generate(
            *decode_audio_batch(self.model.network.encoder, audio, MAX_AUDIO_SECONDS)
        )

    def _compute_logits(self, hidden: Any) -> Any:
        bias = self.model.head.bias
        return dense(
            hidden, self.output_kernel, bias if bias is None else tf.cast(bias, hidden.dtype)
        )

    def _generate(
        self, collate: Collate, lengths: Any, status: Any, is_blank: Any = False
    ) -> Outputs:
        config = self._config

        def decode(indices: Any) -> tuple[Any, Any]:
            hypotheses = self.model.runner.decode(*collate(indices), config, self._compute_logits)
            return hypotheses.tokens[:: config.num_beams], hypotheses.log_probs[:: config.num_beams]

        costs = lengths + DECODING_COST_TOKENS
        tokens, log_probs = map_length_buckets(decode, costs, *get_generation_limits(config))
        ids = tf.ragged.boolean_mask(tokens, tokens != self.model.tokenizer.eos_id)
        return attach_status(
            status,
            text=tf.where(is_blank, "", apply_rules(WHITESPACE_RULES, self.tokenizer.decode(ids))),
            log_prob=tf.where(is_blank, 0.0, log_probs),
        )
