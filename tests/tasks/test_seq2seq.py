import json

import keras
import numpy as np
import pytest
import sacrebleu
import tensorflow as tf

import tf_nlm
from tests.helpers.support import (
    EDGE_CASE_TEXTS,
    assert_builtin_ops,
    create_translation_pairs,
    run_python,
    scale_weights,
)
from tf_nlm import models
from tf_nlm.common.types import IGNORE
from tf_nlm.metrics import generation
from tf_nlm.serving.tokenizers.base import apply_rules as graph_apply
from tf_nlm.tasks import Seq2Seq
from tf_nlm.text import pretokenizers

PAIRS = create_translation_pairs(400)
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
TEXTS = ["ein roter Hund läuft", "hier", "Hund hier ein"]
TRANSFORMER_OPTIONS = {"width": 48, "num_layers": 2, "num_heads": 4, "dropout": 0.0}
RECIPE_OVERRIDES = {
    "vocabulary_size": 300,
    "epochs": 1,
    **{
        f"{part}.{key}": 16
        for part in ("encoder", "decoder")
        for key in ("width", "embedding_width")
    },
}


def create_model(architecture, cell="lstm", **options):
    if architecture == "transformer":
        networks = (
            models.TransformerEncoder(**TRANSFORMER_OPTIONS),
            models.TransformerDecoder(**TRANSFORMER_OPTIONS),
        )
    else:
        networks = (
            models.BiRNN(cell, 16, embedding_width=16, input_scale=4.0),
            models.RecurrentDecoder(cell, 24, 2, 16, attention=architecture, key_width=16),
        )
    tokenizer = tf_nlm.text.WordTokenizer.train(SOURCES + TARGETS)
    return Seq2Seq(models.EncoderDecoder(*networks, shared_embedding=True), tokenizer, **options)


@pytest.fixture(scope="module")
def translator():
    return tf_nlm.zoo.load("transformer-multi30k-de-en")


@pytest.mark.parametrize(
    ("architecture", "cell"),
    [("transformer", ""), ("additive", "lstm"), ("dot", "gru"), ("none", "lstm")],
)
def test_beam_scores_match_teacher_forcing_in_any_batch(architecture, cell):
    model = scale_weights(create_model(architecture, cell), 2)
    options = {"num_beams": 3, "max_new_tokens": 5, "skip_unknown": True}
    batched_beams = model.n_best(TEXTS, **options)
    for text, beams in zip(TEXTS, batched_beams, strict=True):
        (single_beams,) = model.n_best([text], **options)
        assert [x.text for x in single_beams] == [x.text for x in beams]
        assert len({x.text for x in beams}) == 3
        normalized_scores = [x.log_prob / x.tokens for x in beams]
        assert normalized_scores == sorted(normalized_scores, reverse=True)
        for beam in beams:
            ((inputs, labels),) = model.create_batch_generator([text], [beam.text], 1)(None)
            with tf_nlm.ops.use_portable():
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs))
            assert beam.log_prob == pytest.approx(-np.sum(losses[0, : beam.tokens]), rel=1e-4)
    weights = model.align(TEXTS[0], "a dog").weights
    assert weights.shape == (3, 6)
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-5)
    assert (np.ptp(weights) < 1e-6) == (architecture == "none")


@pytest.mark.parametrize(
    "architecture", ["additive", pytest.param("transformer", marks=pytest.mark.slow)]
)
def test_fit_learns_sentence_reversal_and_model_reloads(architecture, tmp_path):
    model = create_model(architecture)
    learning_rate, epochs = (0.003, 60) if architecture == "transformer" else (0.01, 25)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, 25 * epochs))
    )
    model.fit(model.dataset(SOURCES, TARGETS, batch_size=16), epochs=epochs, verbose=0)
    expected = ["runs dog red a", "here", "a here dog"]
    assert model.translate(TEXTS) == model.translate(TEXTS, num_beams=1) == expected
    model.save(tmp_path / "model.keras")
    code = "import sys, tf_nlm, keras; m = keras.saving.load_model(sys.argv[1]); n = m.network\n"
    code += "print(m.translate(sys.argv[2:]), n.encoder.embedding is n.decoder.embedding)"
    assert run_python(code, tmp_path / "model.keras", *TEXTS).stdout == f"{expected} True\n"


def test_batches_respect_token_limit_and_loss_is_smoothed():
    model = scale_weights(create_model("transformer", label_smoothing=0.2), 2)
    generate_batches = model.create_batch_generator(SOURCES, TARGETS, 256, 60)
    first, second = (generate_batches(np.random.default_rng(seed)) for seed in (0, 1))
    assert len(first) == len(second)
    assert sum(len(y) for _, y in first) == len(PAIRS)
    assert 50 < max(max(x["source"].size, y.size) for x, y in first) <= 60

    ((inputs, labels),) = model.create_batch_generator(SOURCES[:9], TARGETS[:9], 9)(None)
    label_mask, vocabulary_size = labels != IGNORE, model.tokenizer.vocabulary_size
    reference_loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2)
    expected = reference_loss(
        np.eye(vocabulary_size)[labels[label_mask]], model(inputs)[label_mask]
    )
    dataset = model.dataset(SOURCES[:9], TARGETS[:9], batch_size=2)
    assert model.evaluate(dataset, verbose=0) == pytest.approx(float(expected), rel=1e-5)


def test_from_encoder_copies_language_model(trained, tmp_path):
    tokenizer = tf_nlm.text.BytePairTokenizer.train(TARGETS, 270)
    decoder = models.RecurrentDecoder(width=8, embedding_width=8)
    model = Seq2Seq.from_encoder(trained, decoder, tokenizer)
    embedding_matrix = trained.network.embedding.embeddings.numpy()
    np.testing.assert_array_equal(model.network.encoder.embedding.embeddings, embedding_matrix)
    model.fit(model.dataset(["The cat sleeps."], ["a dog"]), verbose=0)
    assert not np.array_equal(model.network.encoder.embedding.embeddings, embedding_matrix)
    np.testing.assert_array_equal(trained.network.embedding.embeddings, embedding_matrix)
    loaded = tf_nlm.zoo.load(tf_nlm.zoo.save(model, tmp_path / "model"))
    assert loaded.source_tokenizer.vocabulary == trained.tokenizer.vocabulary
    assert loaded.n_best(["A dog"], num_beams=1) == model.n_best(["A dog"], num_beams=1)


@pytest.mark.slow
@pytest.mark.dataset
@pytest.mark.parametrize(("name", "min_bleu"), [("seq2seq", 34), ("transformer", 37.5)])
def test_zoo_entry_matches_published_bleu(name, min_bleu):
    name = f"{name}-multi30k-de-en"
    sources, targets = zip(*tf_nlm.data.load("multi30k-de-en", "test"), strict=True)
    bleu = sacrebleu.corpus_bleu(tf_nlm.zoo.load(name).translate(sources), [targets]).score
    assert bleu >= min_bleu
    assert bleu == pytest.approx(tf_nlm.zoo.info(name).scores["test"]["bleu"], abs=0.1)


def test_translate_handles_edge_case_texts(translator):
    sentence = "Ein Mann liest ein Buch."
    translations = translator.translate(
        [sentence, "", " \t", f"\ufeff {sentence.replace(' ', '  ')}\r", "你好 🙂"]
    )
    assert translations[:4] == ["A man is reading a book.", "", "", "A man is reading a book."]
    assert translations[4] == "你好 🙂"
    assert translator.translate([f"{sentence} Ein Hund. " * 60]) == [
        " ".join([translations[0], "A dog."] * 60)
    ]
    assert translator.translate([]) == []
    with pytest.raises(ValueError, match=r"text 2 of 2.* takes 256"):
        translator.translate([sentence, f"{sentence} {sentence[:-1] * 100}"])
    with pytest.raises(TypeError, match="list"):
        translator.translate(sentence)
    with pytest.raises(ValueError, match="translate but not caption"):
        translator.caption(["dog.jpg"])
    with pytest.raises(ValueError, match="2 sources, but targets for 1"):
        translator.dataset(["a", "b"], ["a"])


@pytest.mark.parametrize(
    "lines",
    [
        "Er geht zu.\n„Wohin?“\nÜber den Fluss!\nGut",
        "Dr. A. Ott kam am 3. Mai mit Prof. Roth bzw. Frau Roth z.B. Heim.",
        "他说：“好。”\n真的吗？！\n对。",
    ],
)
def test_sentence_splitting_matches_in_python_and_graph(lines):
    text = lines.replace("\n", " ")
    assert pretokenizers.apply_rules(pretokenizers.SENTENCE_SPLIT_RULES, text) == lines
    assert graph_apply(pretokenizers.SENTENCE_SPLIT_RULES, text) == lines


def test_align_matches_words_and_plots_literal_text(tmp_path):
    model = tf_nlm.zoo.load("seq2seq-multi30k-de-en")
    alignment = model.align("Ein Hund springt über einen Zaun.")
    attended_words = dict(
        zip(alignment.target, np.take(alignment.source, alignment.weights.argmax(1)), strict=True)
    )
    assert (attended_words["dog"], attended_words["fence"]) == ("Hund", "Zaun")
    model.align("Ein Hund", r"$\frac$ dog").plot().savefig(tmp_path / "plot.png")


def test_bleu_tokenizes_chinese_and_uses_all_references():
    assert generation.compute_translation_bleu(["我们今天去了北京"], ["我们今天去了上海"]).bleu > 50
    references = [["A cat.", "A dog runs on the grass ."], ["Two men sit on a bench"]]
    texts = ["a dog runs on the grass", "Two men sit on a bench."]
    assert generation.compute_caption_bleu(texts, references).bleu == pytest.approx(100)


def test_export_matches_python_translation(translator, serve, tmp_path):
    export_directory = tf_nlm.serving.export(translator, tmp_path, num_beams=3)
    assert_builtin_ops(export_directory)
    texts = ["Zwei Kinder spielen  im Park. Dr. Ott singt. 🙂", "", *EDGE_CASE_TEXTS[:3]]
    served = serve(
        export_directory, "serving_default", [*texts, "Ein Hund. " + "Hund " * 300, "\udcff"]
    )
    assert served["text"] == [*translator.translate(texts, num_beams=3), "", ""]
    assert served["status"] == ["ok"] * 5 + ["longer than 256 tokens", "not valid UTF-8"]


def test_cli_translates_line_by_line(cli, tmp_path):
    (tmp_path / "in.de").write_text("Ein Mann liest ein Buch.\n\nEin Hund.\n")
    name = "transformer-multi30k-de-en"
    output = cli("translate", name, "--file", tmp_path / "in.de", "--n-best", "--num-beams", 2).out
    rows = list(map(json.loads, output.splitlines()))
    assert [row[0]["text"] for row in rows] == ["A man is reading a book.", "", "A dog."]
    assert len(rows[0]) == 2


def test_recipe_trains_on_parallel_files_and_fine_tunes_on_tsv(cli, tmp_path):
    source_path, target_path, tsv_path = (tmp_path / name for name in ("my.de", "my.en", "my.tsv"))
    source_path.write_text("\n".join([*SOURCES[:60], "Hund " * 300]))
    target_path.write_text("\n".join([*TARGETS[:60], "dogs"]))
    tsv_path.write_text("\n".join(map("\t".join, PAIRS[:40])))
    recipe, output_directory = "seq2seq-multi30k-de-en", tmp_path / "run"
    set_options = [
        part for key, value in RECIPE_OVERRIDES.items() for part in ("--set", f"{key}={value}")
    ]
    output = cli(
        "train",
        recipe,
        "--train",
        source_path,
        target_path,
        "--valid",
        tsv_path,
        "--out",
        output_directory,
        *set_options,
    )
    assert "60 examples; 1 more" in output.err
    assert (
        json.loads(cli("evaluate", output_directory, tsv_path, "--json").out)
        == (tf_nlm.zoo.info(output_directory).scores["valid"])
    )
    assert "61 lines and" in cli("evaluate", output_directory, source_path, tsv_path, status=2).err
    tuned = tf_nlm.training.train(
        recipe,
        tmp_path / "tuned",
        train=PAIRS[:20],
        init=output_directory,
        overrides={"epochs": 1, "decoder.dropout": 0.0},
    )
    assert (tuned.network["decoder"]["width"], tuned.network["decoder"]["dropout"]) == (16, 0.0)


@pytest.mark.slow
def test_recipe_trains_on_jax_without_tensorflow(tmp_path):
    (path := tmp_path / "my.tsv").write_text("\n".join(map("\t".join, PAIRS[:20])))
    code = (
        "import sys; sys.modules['tensorflow'] = None; import tf_nlm.cli as c; sys.exit(c.main())"
    )
    set_options = ["--set", "encoder.num_layers=1", "--set", "decoder.num_layers=1", "--epochs", 1]
    command = [
        "train",
        "transformer-multi30k-de-en",
        "--train",
        path,
        "--valid",
        path,
        *set_options,
    ]
    run_python(code, *command, "--out", tmp_path / "run", env={"KERAS_BACKEND": "jax"})
    model = tf_nlm.zoo.load(tmp_path / "run")
    loss = model.evaluate(model.dataset(SOURCES[:20], TARGETS[:20]), verbose=0)
    assert loss == pytest.approx(
        tf_nlm.zoo.info(tmp_path / "run").scores["valid"]["loss"], rel=1e-4
    )


def test_recipe_uses_language_model_as_encoder(rnnlm, tmp_path):
    overrides = {**RECIPE_OVERRIDES, "training.encoder_from": "rnnlm-ptb", "learning_rate": 1e-9}
    pairs = [pair[::-1] for pair in PAIRS[:20]]
    tf_nlm.training.train(
        "seq2seq-multi30k-de-en", tmp_path / "run", train=pairs, overrides=overrides
    )
    encoder = tf_nlm.zoo.load(tmp_path / "run").network.encoder
    for actual, expected_weight in zip(encoder.weights, rnnlm.network.weights, strict=True):
        np.testing.assert_allclose(actual, expected_weight, atol=1e-6)
