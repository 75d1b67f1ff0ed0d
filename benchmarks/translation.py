"""Translation on Multi30k's test split: `python -m benchmarks.translation [--tables NAME ...]`."""

import functools
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables
from tf_nlm.data.batches import batch_by_length
from tf_nlm.inference.seq2seq import MAX_BATCH_SIZE, MAX_LENGTH_OFFSET, MAX_LENGTH_RATIO
from tf_nlm.layers.positions import compute_sinusoids
from tf_nlm.metrics.generation import compute_translation_bleu
from tf_nlm.preprocessing.packing import pad_sequences
from tf_nlm.tasks import Seq2Seq

ENTRIES = ("seq2seq-multi30k-de-en", "transformer-multi30k-de-en")
NUM_BEAMS = 5
Translate = Callable[[Sequence[str]], list[str]]


def load_test_split() -> tuple[list[str], list[str]]:
    pairs = tf_nlm.data.load("multi30k-de-en", "test")
    return [pair.source for pair in pairs], [pair.target for pair in pairs]


def convert_to_pegasus(model: Seq2Seq) -> Any:
    """Copies the weights into transformers' Pegasus, which is a pre-norm Transformer."""
    import torch
    import transformers

    encoder, decoder = model.network.encoder, model.network.decoder
    eos_id = model.tokenizer.eos_id
    sizes = {
        f"{side}_{name}": value
        for side, network in (("encoder", encoder), ("decoder", decoder))
        for name, value in (
            ("layers", len(network.blocks)),
            ("ffn_dim", network.blocks[0].widen.units),
            ("attention_heads", network.blocks[0].attention.num_heads),
        )
    }
    config = transformers.PegasusConfig(
        vocab_size=model.tokenizer.vocabulary_size,
        d_model=encoder.width,
        activation_function="relu",
        scale_embedding=True,
        forced_eos_token_id=None,
        **dict.fromkeys(("pad_token_id", "eos_token_id", "decoder_start_token_id"), eos_id),
        **sizes,
    )
    pegasus = transformers.PegasusForConditionalGeneration(config).eval()

    def copy_weight(target: Any, values: Any) -> None:
        target.data.copy_(torch.tensor(np.asarray(values)))

    def copy_linear(target: Any, layer: Any, units: slice = slice(None)) -> None:
        copy_weight(target.weight, layer.kernel.numpy()[:, units].T)
        copy_weight(target.bias, layer.bias.numpy()[units])

    def copy_norm(target: Any, layer: Any) -> None:
        copy_weight(target.weight, layer.gamma)
        copy_weight(target.bias, layer.beta)

    def copy_attention(target: Any, layer: Any) -> None:
        copy_linear(target.q_proj, layer.query)
        copy_linear(target.k_proj, layer.key_and_value, slice(layer.width))
        copy_linear(target.v_proj, layer.key_and_value, slice(layer.width, None))
        copy_linear(target.out_proj, layer.merge)

    copy_weight(pegasus.model.shared.weight, decoder.embedding.embeddings)
    copy_weight(pegasus.final_logits_bias, model.head.bias)
    for side, network in ((pegasus.model.encoder, encoder), (pegasus.model.decoder, decoder)):
        copy_weight(side.embed_positions.weight, compute_sinusoids(np.arange(1024), encoder.width))
        copy_norm(side.layer_norm, network.norm)
        for layer, block in zip(side.layers, network.blocks, strict=True):
            copy_attention(layer.self_attn, block.attention)
            copy_norm(layer.self_attn_layer_norm, block.attention_norm)
            copy_linear(layer.fc1, block.widen)
            copy_linear(layer.fc2, block.narrow)
            copy_norm(layer.final_layer_norm, block.feedforward_norm)
            if network is decoder:
                copy_attention(layer.encoder_attn, block.source_attention)
                copy_norm(layer.encoder_attn_layer_norm, block.source_norm)
    return pegasus


def translate_with_transformers(model: Seq2Seq, pegasus: Any, texts: Sequence[str]) -> list[str]:
    """Translates in tf_nlm's batches and, like it, stops after `NUM_BEAMS` finished hypotheses."""
    import torch

    ids, eos_id = list(map(model.tokenizer.encode, texts)), model.tokenizer.eos_id
    translations = {}
    for indices in batch_by_length(list(map(len, ids)), MAX_BATCH_SIZE // NUM_BEAMS):
        batch = torch.tensor(pad_sequences([ids[index] for index in indices], eos_id))
        generated_ids = pegasus.generate(
            batch,
            attention_mask=batch != eos_id,
            num_beams=NUM_BEAMS,
            early_stopping=True,
            max_new_tokens=MAX_LENGTH_RATIO * batch.shape[1] + MAX_LENGTH_OFFSET,
        )
        for index, tokens in zip(indices, generated_ids, strict=True):
            translations[index] = model.tokenizer.decode(tokens[tokens != eos_id].tolist())
    return [text for _, text in sorted(translations.items())]


def create_ctranslate2_translator(model: Seq2Seq, pegasus: Any) -> Translate:
    import ctranslate2
    from ctranslate2.converters.transformers import PegasusLoader

    tokenizer = model.tokenizer
    pegasus.config.normalize_before, pegasus.config.normalize_embedding = True, False
    spec = PegasusLoader().get_model_spec(pegasus)
    spec.register_source_vocabulary(list(tokenizer.vocabulary))
    spec.register_target_vocabulary(list(tokenizer.vocabulary))
    for name in ("bos_token", "eos_token", "unk_token", "decoder_start_token"):
        setattr(spec.config, name, tokenizer.vocabulary[tokenizer.eos_id])
    spec.decoder.start_from_zero_embedding = False
    spec.validate()
    spec.optimize()
    with tempfile.TemporaryDirectory() as directory:
        spec.save(directory)
        translator = ctranslate2.Translator(
            directory, compute_type="float32", intra_threads=os.cpu_count()
        )

    def translate(texts: Sequence[str]) -> list[str]:
        tokens = list(map(tokenizer.tokenize, texts))
        results = translator.translate_batch(
            tokens, max_batch_size=MAX_BATCH_SIZE // NUM_BEAMS, beam_size=NUM_BEAMS
        )
        return [tokenizer.join(result.hypotheses[0]) for result in results]

    return translate


def measure_speed() -> Rows:
    model, (sources, targets) = tf_nlm.zoo.load(ENTRIES[1]), load_test_split()
    pegasus = convert_to_pegasus(model)
    implementations: dict[str, Translate] = {
        "transformers": functools.partial(translate_with_transformers, model, pegasus),
        "CTranslate2": create_ctranslate2_translator(model, pegasus),
        "ours": model.translate,
    }
    translations: dict[str, list[str]] = {}

    def run_translation(name: str, texts: list[str]) -> None:
        translations[name] = implementations[name](texts)

    single_times, split_times = (
        measure_milliseconds(
            {name: functools.partial(run_translation, name, texts) for name in implementations},
            rounds,
        )
        for texts, rounds in ((sources[:1], 5), (sources, 1))
    )
    for name in implementations:
        yield {
            "library": name,
            "test split, s": split_times[name] / 1e3,
            "speed": f"{split_times['transformers'] / split_times[name]:.2f}x",
            "one sentence, ms": single_times[name],
            "BLEU": compute_translation_bleu(translations[name], targets).bleu,
        }


def measure_beam_sizes() -> Rows:
    for name in ENTRIES:
        measure = functools.partial(tf_nlm.zoo.load(name).measure, *load_test_split())
        yield {"entry": name, **{f"{n} beams": measure(num_beams=n).bleu for n in (1, NUM_BEAMS)}}


if __name__ == "__main__":
    print_selected_tables(
        __doc__,
        speed=(f"{ENTRIES[1]} with {NUM_BEAMS} beams, in float32", measure_speed),
        beams=("BLEU", measure_beam_sizes),
    )
