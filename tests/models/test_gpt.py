"""Behavior specific to a language model with a growing cache and a maximum context length."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_nlm
from tests.helpers.support import assert_builtin_ops, compute_log_probs, scale_weights
from tf_nlm.models import GPT
from tf_nlm.tasks import LanguageModel
from tf_nlm.text import BytePairTokenizer

MAX_LENGTH = 24
PROMPTS = ["The old man ate", "", "A", "My aunt"]


def create_model(lines, ends_lines=True, **options):
    config = BytePairTokenizer.train(lines, 330).get_config()
    tokenizer = BytePairTokenizer(config["vocabulary"], config["merges"], ends_lines=ends_lines)
    return LanguageModel(GPT(16, 2, 2, max_length=MAX_LENGTH, **options), tokenizer)


@pytest.fixture(scope="module", params=[True, False], ids=["own", "like GPT-2"])
def gpt(request, lines):
    keras.utils.set_random_seed(0)
    return scale_weights(create_model(lines, request.param, norm_first=not request.param), 3)


def generate_without_cache(gpt, prompt, count, penalty=1.0):
    eos_id, prompt_ids = gpt.tokenizer.eos_id, gpt.tokenizer.encode(prompt)
    ids = [eos_id, *prompt_ids] if gpt.tokenizer.ends_lines or not prompt_ids else prompt_ids
    new_ids = []
    while len(new_ids) < count:
        logits = gpt([ids + new_ids])[0, -1].numpy()
        seen_ids = list({*prompt_ids, *new_ids, (ids + new_ids)[-1]})
        logits[seen_ids] *= np.where(logits[seen_ids] > 0, 1 / penalty, penalty)
        if logits.argmax() == eos_id:
            break
        new_ids.append(logits.argmax())
    return gpt.tokenizer.decode(new_ids)


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_generate_with_cache_matches_uncached_generation(gpt, penalty):
    expected = [generate_without_cache(gpt, prompt, 7, penalty) for prompt in PROMPTS]
    assert len(set(expected)) > 2
    assert gpt.generate(PROMPTS, 7, repetition_penalty=penalty) == expected
    assert ["".join(gpt.stream(x, 7, repetition_penalty=penalty)) for x in PROMPTS] == expected


def test_beam_search_is_batch_independent_and_seeded_stream_is_reproducible(gpt):
    expected = [gpt.generate([prompt], 5, num_beams=3)[0] for prompt in PROMPTS]
    assert gpt.generate(PROMPTS, 5, num_beams=3) == expected
    options = {"max_new_tokens": 9, "temperature": 3.0, "top_k": 50, "top_p": 0.95}
    chunks = list(gpt.stream("A dog", seed=1, **options))
    assert len(chunks) > 3
    assert ["".join(chunks)] == gpt.generate(["A dog"], seed=1, **options)
    assert ["".join(chunks)] != gpt.generate(["A dog"], seed=2, **options)


def test_generate_fills_context_and_rejects_longer_input(gpt):
    prompt = "?" * int(gpt.get_max_prompt_length(7))
    assert gpt.generate([prompt, "A"], 7)[0] == generate_without_cache(gpt, prompt, 7)
    with pytest.raises(ValueError, match=f"do not fit in the model's context of {MAX_LENGTH}"):
        gpt.generate([prompt + "?"], 7)
    with pytest.raises(ValueError, match=f"at most {MAX_LENGTH} tokens"):
        gpt.dataset(["text"], sequence_length=MAX_LENGTH + 1)


def test_log_probs_use_half_overlapping_windows(gpt, lines):
    stream = gpt.tokenizer.encode_stream(lines[:9])
    ids, expected = [gpt.tokenizer.eos_id, *stream], []
    for index in range(len(stream)):
        start = max(0, index // (MAX_LENGTH // 2) - 1) * (MAX_LENGTH // 2)
        expected.append(tf.nn.log_softmax(gpt([ids[start : index + 1]])[0, -1])[stream[index]])
    assert len(stream) > 2 * MAX_LENGTH
    np.testing.assert_allclose(gpt.log_probs(stream), expected, atol=1e-4)
    result = gpt.measure(iter(lines[:9]))
    assert result.words == sum(len(line.split()) + 1 for line in lines[:9])
    assert result.word_perplexity == pytest.approx(np.exp(-np.sum(expected) / result.words), 1e-4)


def test_score_handles_short_and_long_texts(gpt):
    short, long = ([*gpt.tokenizer.encode(x), gpt.tokenizer.eos_id] for x in ("A dog", "?" * 60))
    expected = gpt.log_probs(np.int32(long)).sum(), compute_log_probs(gpt, short).sum()
    np.testing.assert_allclose(gpt.score(["?" * 60, "A dog"]), expected, rtol=1e-5)


def test_gpt_trains_saves_and_loads(lines, tmp_path):
    lm = create_model(lines, dropout=0.0)
    lm.compile(keras.optimizers.Adam(0.02))
    lm.fit(lm.dataset(lines, 4, MAX_LENGTH), epochs=25, verbose=0)
    texts = ["My aunt sat", "", "The old man ate 12"]
    assert lm.generate(texts, 9)[::2] == [" on the mat.", " figs, twice!"]
    lm.save(tmp_path / "lm.keras")
    directory = tf_nlm.zoo.save(lm, tmp_path / "model")
    for loaded in (keras.saving.load_model(tmp_path / "lm.keras"), tf_nlm.zoo.load(directory)):
        np.testing.assert_array_equal(loaded([[0, 3, 4, 5]]), lm([[0, 3, 4, 5]]))
        assert loaded.tokenizer.get_config() == lm.tokenizer.get_config()


def test_export_matches_model(gpt, serve, tmp_path):
    options = {"max_new_tokens": 6, "repetition_penalty": 1.2}
    export, texts = (
        tf_nlm.serving.export(gpt, tmp_path, **options),
        [*PROMPTS, "?" * (3 * MAX_LENGTH)],
    )
    assert_builtin_ops(export)
    scored = serve(export, "serving_default", texts)
    np.testing.assert_allclose(np.float32(scored["log_prob"]), gpt.score(texts), rtol=1e-4)
    served = tf.saved_model.load(export)
    generated = served.signatures["generate"](tf.constant(texts))["text"].numpy()
    assert [text.decode() for text in generated] == [*gpt.generate(PROMPTS, **options), ""]


def test_generate_honors_end_ids_suppressed_ids_and_defaults(gpt, tmp_path):
    (baseline_ids,) = gpt.runner.generate_ids(
        *encode_prompt(gpt, "A dog"), [[]], gpt.create_generation_config(max_new_tokens=7)
    )
    end_index = max(np.unique(baseline_ids, return_index=True)[1])
    assert end_index > 0
    options = {"end_ids": [baseline_ids[end_index]], "generation_defaults": '{"max_new_tokens": 7}'}
    model = LanguageModel(gpt.network, gpt.tokenizer, **options)
    model = tf_nlm.zoo.load(tf_nlm.zoo.save(model, tmp_path / "model"))
    expected = gpt.tokenizer.decode(baseline_ids[: end_index + 1])
    assert model.generate(["A dog"]) == [expected] == ["".join(model.stream("A dog"))]
    model.end_ids, model.suppressed_ids = (), baseline_ids[:1].tolist()
    config = model.create_generation_config()
    (actual,) = model.runner.generate_ids(*encode_prompt(gpt, "A dog"), [[]], config)
    assert len(actual) == 7
    assert baseline_ids[0] not in actual


def encode_prompt(gpt, prompt):
    ids, eos_id = gpt.tokenizer.encode(prompt), gpt.tokenizer.eos_id
    return [[eos_id, *ids, eos_id]], [len(ids)]
