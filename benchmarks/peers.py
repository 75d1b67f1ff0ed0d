"""Baselines: the same weights and calls in other libraries."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tf_nlm
from benchmarks.cases import CLASSIFIER, Case
from tf_nlm.zoo.importers import hub

Call = Callable[[list[Any]], Any]

PADDED_BATCH_SIZE = 32
GPT2, BERT = "hf://openai-community/gpt2", "hf://google-bert/bert-base-uncased"


def load_transformers_model(class_suffix: str, hub_uri: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    directory = hub.fetch_repository(hub_uri, with_weights=True)
    model = getattr(transformers, f"AutoModel{class_suffix}").from_pretrained(directory)
    return model, transformers.AutoTokenizer.from_pretrained(directory)


def run_padded_batches(call: Callable[..., Any], tokenizer: Any, texts: list[str]) -> None:
    import torch

    with torch.inference_mode():
        for start in range(0, len(texts), PADDED_BATCH_SIZE):
            batch = texts[start : start + PADDED_BATCH_SIZE]
            call(**tokenizer(batch, padding=True, return_tensors="pt"))


def create_baseline(case: Case, model: Any) -> tuple[str, Call] | None:
    if case.model == "gpt2":
        return "transformers", _create_gpt2_baseline(case.method_name)
    if case.model in ("bert-base-uncased", CLASSIFIER):
        class_suffix = "ForSequenceClassification" if case.model == CLASSIFIER else "ForMaskedLM"
        return "transformers", functools.partial(
            run_padded_batches, *load_transformers_model(class_suffix, BERT)
        )
    if case.model == "transformer-multi30k-de-en":
        from benchmarks.translation import convert_to_pegasus, create_ctranslate2_translator

        return "CTranslate2", create_ctranslate2_translator(model, convert_to_pegasus(model))
    if case.model == "word2vec-enwiki":
        from gensim.models import KeyedVectors

        vectors = KeyedVectors(model.width)
        vectors.add_vectors(list(model.words), model.vectors)
        return "gensim", lambda words: list(map(vectors.most_similar, words))
    if case.model == "ngram-ptb":
        import kenlm

        with tempfile.TemporaryDirectory() as directory:
            kenlm_model = kenlm.Model(str(tf_nlm.zoo.save(model, Path(directory, "ngram.arpa"))))
        tokenize = model.tokenizer.tokenize  # KenLM has no tokenizer.
        return "KenLM", lambda texts: [
            kenlm_model.score(" ".join(tokenize(text))) for text in texts
        ]
    return None


def _create_gpt2_baseline(method_name: str) -> Call:
    model, tokenizer = load_transformers_model("ForCausalLM", GPT2)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"

    def score(**inputs: Any) -> Any:
        return model(**inputs, labels=inputs["input_ids"])

    generate = functools.partial(model.generate, max_new_tokens=20)
    return functools.partial(
        run_padded_batches, score if method_name == "score" else generate, tokenizer
    )
