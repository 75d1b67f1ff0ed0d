import itertools

import numpy as np
import pytest
import tensorflow as tf

from tf_nlm.decoding import GenerationConfig
from tf_nlm.decoding.batch_compaction import run_loop_with_compaction
from tf_nlm.decoding.loop import DecodingLoop

EOS_ID, VOCABULARY_SIZE = 0, 4
# Each token depends on the two before it, so a beam that gets another beam's state is detected.
LOG_PROBS = tf.nn.log_softmax(
    np.random.default_rng(3).normal(size=(VOCABULARY_SIZE,) * 3).astype("f") * 1.5
)


def run_decoding(first_tokens, **options):
    def step(last_token_ids, state):
        return tf.gather_nd(LOG_PROBS, tf.stack([state[0], last_token_ids], 1)), [last_token_ids]

    config = GenerationConfig(**options)
    last_token_ids = tf.constant(first_tokens)
    loop = DecodingLoop(step, EOS_ID, config)
    initial_state = loop.initialize_state(last_token_ids, [tf.zeros_like(last_token_ids)])
    hypotheses = loop.run_loop(initial_state, config.sample_uniform(len(first_tokens)))
    return tf.nest.map_structure(lambda x: x.numpy(), hypotheses)


def compute_log_prob(first_token, tokens):
    path = [0, first_token, *tokens]
    return sum(LOG_PROBS.numpy()[tuple(path[i : i + 3])] for i in range(len(tokens)))


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0, 3.0])
def test_wide_beam_search_matches_brute_force(penalty):
    sequences = [
        t for n in (1, 2, 3, 4) for t in itertools.product(range(VOCABULARY_SIZE), repeat=n)
    ]
    complete = [t for t in sequences if EOS_ID not in t[:-1] and (t[-1] == EOS_ID or len(t) == 4)]
    hypotheses = run_decoding(
        [1, 2, 3], max_new_tokens=4, num_beams=len(complete), length_penalty=penalty
    )
    for prompt, first_token in enumerate([1, 2, 3]):
        ranked = sorted(
            complete, key=lambda t: -compute_log_prob(first_token, t) / len(t) ** penalty
        )
        for row, tokens in enumerate(ranked, start=prompt * len(complete)):
            assert tuple(hypotheses.tokens[row, : hypotheses.lengths[row]]) == tokens
            assert hypotheses.log_probs[row] == pytest.approx(
                compute_log_prob(first_token, tokens), rel=1e-5
            )


@pytest.mark.parametrize("size", [1000, 1003])
def test_beam_search_selects_top_k_of_large_vocabulary(size):
    logits = np.random.default_rng(0).normal(size=(6, size)).astype("f")
    logits[:, -2:] += 3
    loop = DecodingLoop(
        lambda last_token_ids, state: (tf.gather(logits, last_token_ids), state),
        EOS_ID,
        GenerationConfig(1, num_beams=4),
    )
    hypotheses = loop.run_loop(loop.initialize_state(tf.range(6), []), None)
    log_probs, tokens = tf.math.top_k(tf.nn.log_softmax(logits), 4)
    np.testing.assert_array_equal(hypotheses.tokens[:, 0], np.ravel(tokens))
    np.testing.assert_allclose(hypotheses.log_probs, np.ravel(log_probs), rtol=1e-5)


@pytest.mark.parametrize("beams", [1, 3])
def test_batch_compaction_preserves_hypotheses(beams):
    def create_loop(static_inputs):
        def step(last_token_ids, state):
            log_probs = tf.gather_nd(LOG_PROBS, tf.stack([state[0], last_token_ids], 1))
            return log_probs - [2, 0, 0, 0], [last_token_ids]

        return DecodingLoop(
            step, EOS_ID, GenerationConfig(7, num_beams=beams), max_lengths=static_inputs[0]
        )

    max_lengths = tf.constant([9, 1, 4, 2, 9, 3, 6, 5])
    last_token_ids = tf.constant([1, 2, 3, 1, 2, 3, 1, 2])
    initial_state = create_loop([max_lengths]).initialize_state(
        last_token_ids, [tf.zeros_like(last_token_ids)]
    )
    expected = create_loop([max_lengths]).run_loop(initial_state, None)
    assert len(set(expected.lengths.numpy())) > 4
    actual = run_loop_with_compaction(create_loop, [max_lengths], initial_state)
    for actual_field, expected_field in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_field, expected_field)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 1}, {"top_k": 1}, {"top_p": 0.0}, {"temperature": 0}, {"temperature": 1e-4}],
)
def test_degenerate_options_decode_greedily(options):
    path = [0, 2]
    while len(path) < 8 and path[-1] != EOS_ID:
        path.append(LOG_PROBS.numpy()[path[-2], path[-1]].argmax())
    hypotheses = run_decoding([2], max_new_tokens=6, **options)
    assert hypotheses.tokens[0, : hypotheses.lengths[0]].tolist() == path[2:]


@pytest.mark.parametrize(
    ("options", "power", "kept"),
    [
        ({"temperature": 1.0}, 1, 4),
        ({"temperature": 2.0}, 0.5, 4),
        ({"top_k": 2}, 1, 2),
        ({"top_k": 99}, 1, 4),
        ({"top_p": None}, 1, 3),
    ],
)
def test_sampling_matches_expected_distribution(options, power, kept):
    probabilities = np.exp(LOG_PROBS.numpy()[0, 1])
    order = np.argsort(-probabilities)
    if "top_p" in options:
        options = {"top_p": probabilities[order[:2]].sum() + 1e-3}
    expected = probabilities**power * np.isin(np.arange(VOCABULARY_SIZE), order[:kept])
    tokens = run_decoding([1] * 40_000, max_new_tokens=1, seed=0, **options).tokens[:, 0]
    assert len(set(tokens)) == kept
    np.testing.assert_allclose(
        np.bincount(tokens, minlength=VOCABULARY_SIZE) / len(tokens),
        expected / expected.sum(),
        atol=0.008,
    )


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=str)
def test_generate_is_independent_of_batching(trained, options):
    prompts = ["The old man ate", "", "My aunt sat on", "A dog said"]
    batched = trained.generate(prompts, **options)
    assert batched == [trained.generate([prompt], **options)[0] for prompt in prompts]
    assert [batched[0], *batched[2:]] == ["12 figs, twice!", "the mat.", "你好。"]


def test_sampling_is_reproducible_only_with_seed(trained):
    def sample_texts(**options):
        return trained.generate([""] * 20, temperature=1.0, **options)

    assert sample_texts(seed=1) == sample_texts(seed=1) != sample_texts(seed=2)
    assert len(set(sample_texts(seed=1))) > 3
    assert sample_texts() != sample_texts()


def test_generate_applies_max_new_tokens_and_skip_unknown(lm):
    lm.head.bias.assign(np.eye(lm.tokenizer.vocabulary_size)[lm.tokenizer.unk_id] * 9)
    assert lm.generate(["The"], max_new_tokens=2, skip_unknown=False) == ["<unk> <unk>"]
    assert lm.generate(["The"], max_new_tokens=0) == [""]
    assert "<unk>" not in lm.generate(["The"])[0]


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 2},
        {"top_k": 0},
        {"max_new_tokens": 2.5},
        {"temperature": -1},
        {"max_new_tokens": 10**9},
        {"num_beams": 2, "top_k": 3},
    ],
)
def test_generation_config_error_names_invalid_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GenerationConfig(**options)
