"""GPT-2 and BERT against transformers and CTranslate2, all in float32.

Run as `python -m benchmarks.pretrained`.
"""

import functools
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import tf_nlm
from benchmarks.measure import Rows, measure_milliseconds, print_selected_tables
from benchmarks.peers import BERT, GPT2, load_transformers_model, run_padded_batches
from tf_nlm.zoo.importers import hub

NEW_TOKENS, STEP_TOKENS = 64, 1024


def load_sentences() -> list[str]:
    return [example.text for example in tf_nlm.data.load("sst2", "test")]


def measure_generation() -> Rows:
    import ctranslate2

    model = tf_nlm.zoo.load(GPT2)
    baseline, tokenizer = load_transformers_model("ForCausalLM", GPT2)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    with tempfile.TemporaryDirectory() as directory:
        source = str(hub.fetch_repository(GPT2, with_weights=True))
        ctranslate2.converters.TransformersConverter(source).convert(directory, force=True)
        generator = ctranslate2.Generator(
            directory, compute_type="float32", intra_threads=os.cpu_count()
        )

    def generate_with_transformers(prompts: list[str]) -> Any:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        return baseline.generate(**inputs, max_new_tokens=NEW_TOKENS)

    def generate_with_ctranslate2(prompts: list[str]) -> Any:
        tokens = list(map(tokenizer.tokenize, prompts))
        return generator.generate_batch(
            tokens, max_length=NEW_TOKENS, include_prompt_in_result=False
        )

    implementations: dict[str, Callable[[list[str]], Any]] = {
        "transformers": generate_with_transformers,
        "CTranslate2": generate_with_ctranslate2,
        "ours": functools.partial(model.generate, max_new_tokens=NEW_TOKENS),
    }
    # Prompts of equal length that do not end early, so every implementation does the same work.
    prefixes = [
        model.tokenizer.decode(model.tokenizer.encode(x)[:8]) for x in load_sentences()[:40:3]
    ]
    texts = model.generate(prefixes, NEW_TOKENS)
    prompts = [
        x
        for x, text in zip(prefixes, texts, strict=True)
        if len(model.tokenizer.encode(text)) >= NEW_TOKENS
    ]
    for batch_size in (1, 8):
        steps = {
            name: functools.partial(call, (prompts * 8)[:batch_size])
            for name, call in implementations.items()
        }
        throughputs = {
            k: 1e3 * batch_size * NEW_TOKENS / ms
            for k, ms in measure_milliseconds(steps, 2).items()
        }
        ratios = {
            f"over {k}": f"{throughputs['ours'] / throughputs[k]:.2f}x"
            for k in list(throughputs)[:2]
        }
        yield {"batch": batch_size, **throughputs, **ratios}


def measure_encoding() -> Rows:
    for method_name, hub_uri, sentence_count in (
        ("embed", "hf://sentence-transformers/all-MiniLM-L6-v2", 512),
        ("classify", BERT, 96),
    ):
        model = tf_nlm.zoo.load(hub_uri)
        class_suffix = ""
        if method_name == "classify":
            model = tf_nlm.tasks.Classifier(model, ["bad", "good"])
            class_suffix = "ForSequenceClassification"
        baseline, tokenizer = load_transformers_model(class_suffix, hub_uri)
        for texts in (load_sentences()[1:2], load_sentences()[:sentence_count]):
            steps = {
                "transformers": functools.partial(run_padded_batches, baseline, tokenizer, texts),
                "ours": functools.partial(getattr(model, method_name), texts),
            }
            times = measure_milliseconds(steps, 2)
            ratio = f"{times['transformers'] / times['ours']:.2f}x"
            name = hub_uri.rpartition("/")[2]
            yield {
                "model": name,
                "call": method_name,
                "sentences": len(texts),
                **times,
                "speed": ratio,
            }


def measure_training_step(library: str) -> tuple[float, float]:
    """Returns the seconds per step and the process's peak memory in GB."""
    ids = np.random.default_rng(0).integers(50_000, size=(1, STEP_TOKENS + 1))
    if library == "ours":
        import keras

        lm = tf_nlm.zoo.load(GPT2)
        lm.compile(keras.optimizers.AdamW(1e-5))
        step = functools.partial(lm.train_on_batch, ids[:, :-1], ids[:, 1:])
    else:
        import torch

        model = load_transformers_model("ForCausalLM", GPT2)[0].train()
        inputs = torch.tensor(ids[:, :-1])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step() -> None:  # type: ignore[misc]
            model(inputs, labels=inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    seconds = measure_milliseconds({library: step}, 2)[library] / 1e3
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_fine_tuning() -> Rows:
    for library in ("PyTorch", "ours"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            seconds, peak_gigabytes = pool.submit(measure_training_step, library).result()
        yield {"library": library, "seconds": seconds, "peak GB": peak_gigabytes}


if __name__ == "__main__":
    print_selected_tables(
        __doc__,
        fine_tuning=(f"A GPT-2 step on {STEP_TOKENS} tokens, with AdamW", measure_fine_tuning),
        generation=(f"GPT-2's tokens per second, for {NEW_TOKENS} new tokens", measure_generation),
        encoding=("Milliseconds per call, on sentences of SST-2", measure_encoding),
    )
