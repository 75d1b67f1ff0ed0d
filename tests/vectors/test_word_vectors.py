import copy
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from gensim.models import KeyedVectors

import tf_nlm
from tests.helpers.support import (
    ROOT,
    assert_builtin_ops,
    create_classification_examples,
    create_language_model,
    run_python,
)
from tf_nlm.vectors import WordVectors, bias_direction, debias, measure_bias
from tf_nlm.vectors.evaluation import read_ratings

PAIRS = [("she", "he"), ("woman", "man"), ("her", "his"), ("girl", "boy")]


@pytest.fixture(scope="module")
def vectors():
    return tf_nlm.zoo.load("word2vec-enwiki")


def convert_to_gensim(vectors):
    reference = KeyedVectors(vectors.width)
    reference.add_vectors(list(vectors), vectors.vectors)
    return reference


def test_queries_match_gensim(vectors):
    reference = convert_to_gensim(vectors)
    query_vector = vectors["paris"]
    queries = [("cat", []), (["king", "woman"], ["man"]), ([query_vector], []), ([], ["war"])]
    batch = vectors.most_similar_batch(*zip(*queries, strict=True))
    for query, batch_result in zip(queries, batch, strict=True):
        expected = dict(reference.most_similar(*query))
        for actual in (vectors.most_similar(*query), batch_result):
            assert [word for word, _ in actual] == list(expected)
            assert dict(actual) == pytest.approx(expected, abs=1e-5)
    assert vectors.most_similar(query_vector) == vectors.most_similar([query_vector])
    assert vectors.analogy("man", "king", "woman")[0].word == batch[1][0].word
    assert vectors.similarity("cat", "dog") == pytest.approx(
        reference.similarity("cat", "dog"), 1e-5
    )
    assert vectors[["cat", "dog"]].shape == (2, 100)
    assert len(vectors.commonest(4).most_similar("the", topn=99)) == 3


@pytest.mark.dataset
def test_evaluation_matches_gensim_with_case_variants(vectors):
    words = [x.title() if row % 3 else x for row, x in enumerate(vectors.words[:3000])]
    words += [x.upper() if len(x) > 1 else f"{x}!" for x in words[:1000]]
    cased = WordVectors(words, [*vectors.vectors[:3000], *vectors.vectors[:1000] + 0.05])
    analogies, pairs = (tf_nlm.data.load(name, "test") for name in ("analogies", "wordsim353"))
    accuracy, sections = convert_to_gensim(cased).evaluate_word_analogies(analogies)
    score = cased.evaluate_analogies(analogies)
    assert score.questions == len(sections[-1]["correct"]) + len(sections[-1]["incorrect"])
    assert score.accuracy == pytest.approx(accuracy, abs=1 / score.questions)
    assert score.questions + score.skipped == 19_544
    pearson, spearman, skipped = convert_to_gensim(cased).evaluate_word_pairs(pairs)
    score = cased.evaluate_similarity(pairs)
    expected = pearson[0], spearman[0], skipped * 3.53
    assert (score.pearson, score.spearman, score.skipped) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("name", ["word2vec-enwiki", "glove-enwiki"])
@pytest.mark.dataset
def test_zoo_entry_matches_published_scores(cli, name):
    card = (ROOT / "zoo" / name / "README.md").read_text()
    for dataset_name, expected in tf_nlm.zoo.info(name).scores.items():
        score = json.loads(
            cli("evaluate", name, tf_nlm.data.load(dataset_name, "test"), "--json").out
        )
        score.pop("sections", None)
        assert score == pytest.approx(expected, abs=1e-3)
        assert f"| {expected.get('accuracy') or expected['spearman']:.3f} |" in card


def test_evaluate_similarity_reads_spreadsheet_export(vectors, tmp_path):
    rows = [("cat", "dog", "9.5"), ("cat", "tax", "1"), ("war", "peace", "4.25")]
    (tmp_path / "clean").write_text("\n".join(map(" ".join, rows)))
    spreadsheet_rows = [f'"{a.title()}";{b};{rating.replace(".", ",")};' for a, b, rating in rows]
    (tmp_path / "saved").write_text(
        "\r\n".join(["\ufeffMy test;;;", "a;b;rating;", *spreadsheet_rows, ";;;"])
    )
    clean, spreadsheet = (
        vectors.evaluate_similarity(tmp_path / name) for name in ("clean", "saved")
    )
    assert clean == spreadsheet
    assert clean.pairs == 3
    (tmp_path / "odd").write_text("cat dog 1\ncat tax\nwar peace 2")
    with pytest.raises(ValueError, match="line 2"):
        vectors.evaluate_similarity(tmp_path / "odd")


def test_word_vectors_errors_describe_invalid_input(vectors):
    with pytest.raises(KeyError, match="'xqzzy' has no vector"):
        vectors.most_similar(["king", "xqzzy"])
    for call, message in [
        (lambda: vectors.most_similar(), "at least one"),
        (lambda: vectors.most_similar(np.ones(3)), "100 finite numbers"),
        (lambda: WordVectors(["a", "a"], [[1], [2]]), "repeat 'a'"),
        (lambda: WordVectors(["a"], [[np.nan]]), "'a' is not finite"),
        (lambda: WordVectors(["a"], [[1], [2]]), "shape"),
        (lambda: debias(vectors, ["he", "it"]), "list of pairs"),
        (lambda: debias(vectors, PAIRS, [("her", "him")]), "'her' is in two pairs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_debias_makes_neutral_words_equidistant_from_pairs(vectors):
    before = measure_bias(vectors, ["nurse", "engineer", "queen"], PAIRS)
    assert before["nurse"] > 0.05 > before["engineer"]
    debiased = debias(vectors, PAIRS, equalize=[("queen", "king")], keep=["actress"])
    np.testing.assert_allclose(np.linalg.norm(debiased.vectors, axis=1), 1, rtol=1e-5)
    assert debiased["nurse"] @ bias_direction(vectors, PAIRS) == pytest.approx(0, abs=1e-6)
    for first, second in [*PAIRS, ("queen", "king")]:
        assert debiased.similarity("nurse", first) == pytest.approx(
            debiased.similarity("nurse", second), abs=1e-6
        )
    assert measure_bias(debiased, ["queen"], PAIRS)["queen"] > 0
    np.testing.assert_allclose(debiased["actress"], vectors.units[vectors.index("actress")])


def test_plot_preserves_distances_and_renders_literal_labels(tmp_path):
    words, angles = ["$a_{$", r"\b", "c"], np.array([0, 1, 2.5])
    planar_vectors = WordVectors(words, np.stack([np.cos(angles), np.zeros(3), np.sin(angles)], 1))
    figure = planar_vectors.plot(words)
    figure.savefig(tmp_path / "map.png")
    assert [label.get_text() for label in figure.axes[0].texts] == words
    first, second, _ = figure.axes[0].collections[0].get_offsets()
    assert np.linalg.norm(first - second) == pytest.approx(2 * np.sin(0.5), 1e-5)


def test_to_embedding_supports_word_and_byte_pair_tokenizers(vectors, lines):
    words = tf_nlm.text.WordTokenizer.train(lines)
    for tokenizer in (words, tf_nlm.text.BytePairTokenizer.train(lines, 330)):
        layer = vectors.to_embedding(tokenizer)
        rows = layer(np.array(tokenizer.encode("The old man 你"))).numpy()
        np.testing.assert_array_equal(rows[:3], vectors[["the", "old", "man"]])
        assert rows[3].std() == pytest.approx(rows[:3].std(), rel=0.7)
        assert not layer.trainable_weights


@pytest.mark.parametrize("trainable", [False, True])
def test_set_embedding_initializes_language_model(vectors, lines, tmp_path, trainable):
    language_model = create_language_model(lines, width=100)
    layer = vectors.to_embedding(language_model.tokenizer, trainable)
    language_model.set_embedding(layer)
    language_model.compile()
    language_model.fit(language_model.dataset(lines, 32, 8), verbose=0)
    language_model.save(tmp_path / "lm.keras")
    loaded = keras.saving.load_model(tmp_path / "lm.keras")
    assert len(loaded.trainable_weights) == len(language_model.trainable_weights)
    change = np.abs(loaded.head.table.numpy() - layer.embeddings.numpy()).max()
    assert 0 < change < 0.02 if trainable else change == 0
    with pytest.raises(ValueError, match=r"16\), tokens by width"):
        create_language_model(lines).set_embedding(layer)


def test_classifier_on_vectors_generalizes_to_unseen_words(vectors, tmp_path):
    texts, labels = ["france", "italy", "germany", "two", "five", "nine"], [*"PPPNNN"]
    classifier = tf_nlm.tasks.Classifier(vectors, ["N", "P"], frozen=True)
    classifier.compile(keras.optimizers.Adam(0.1))
    classifier.fit(classifier.dataset(texts * 20, labels * 20, 6), verbose=0)
    assert classifier.classify(["Poland", "seven"]) == ["P", "N"]
    options = {"init": "glove-enwiki", "overrides": {"epochs": 1}, "quiet": True}
    manifest = tf_nlm.training.train(
        "bilstm-sst2", tmp_path / "out", train=create_classification_examples(40), **options
    )
    assert manifest.network["name"] == "BagOfWords"


def test_model_directory_stores_any_word_and_loads_without_tensorflow(tmp_path):
    unusual_vectors = WordVectors(
        ["a b", "\n", "", "中"], np.random.default_rng(0).normal(size=(4, 3))
    )
    loaded = tf_nlm.zoo.load(tf_nlm.zoo.save(unusual_vectors, tmp_path / "odd"))
    assert loaded.words == unusual_vectors.words
    np.testing.assert_array_equal(loaded.vectors, unusual_vectors.vectors)
    code = "import sys, tf_nlm.cli as c; c.main(sys.argv[1:]); print('keras' in sys.modules)"
    assert run_python(code, "similar", tmp_path / "odd", "a b").stdout.endswith("}\nFalse\n")


def test_export_matches_python_queries(vectors, serve, tmp_path):
    export_directory = tf_nlm.serving.export(vectors, tmp_path, candidates=3)
    assert_builtin_ops(export_directory)
    served = serve(export_directory, "serving_default", ["king", "xqzzy", "paris"])
    assert served["status"][:3] == ["ok", "unknown word", "ok"]
    (king, _), (paris, _) = (
        zip(*vectors.most_similar(word, topn=3), strict=True) for word in ("king", "paris")
    )
    assert served["words"][:9] == [*king, "", "", "", *paris]
    signatures = tf.saved_model.load(export_directory).signatures
    text = tf.constant([b"king", b"\xff"])
    expected = [vectors["king"], np.zeros(100)]
    np.testing.assert_array_equal(signatures["embed"](text=text)["embedding"], expected)
    cosines = [cosine for _, cosine in vectors.most_similar("king", topn=3)]
    np.testing.assert_allclose(
        signatures["serving_default"](text=text)["similarities"][0], cosines, 1e-5
    )


def create_queried_vectors(values, **options):
    vectors = WordVectors(["a", "b", "c"], values, **options)
    assert vectors.most_similar("a", topn=1)[0].word == "b"
    return vectors


@pytest.fixture
def values():
    return np.float32([[1, 0], [1, 1], [0, 1]])


def test_word_vectors_are_independent_of_input_array(values):
    vectors = create_queried_vectors(values)
    values[2] = [1, 0]
    assert vectors["c"].tolist() == [0, 1]
    assert dict(vectors.most_similar("a"))["c"] == vectors.similarity("a", "c") == 0


def test_word_vectors_without_copy_make_input_array_read_only(values):
    assert np.shares_memory(create_queried_vectors(values, copy=False).vectors, values)
    with pytest.raises(ValueError, match="read-only"):
        values[2] = 1


def test_assigning_vectors_updates_queries(values):
    vectors = create_queried_vectors(values)
    vectors.vectors = values[[0, 2, 1]]
    assert vectors.most_similar("a", topn=1)[0].word == "c"
    with pytest.raises(ValueError, match="3 words need as many vectors"):
        vectors.vectors = values[:2]


def test_word_vectors_cannot_be_changed_in_place(values):
    original = create_queried_vectors(values)
    for vectors in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        np.testing.assert_array_equal(vectors.vectors, values)
        for array in (vectors.vectors, vectors.units):
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True
        with pytest.raises(AttributeError):
            vectors.words = ("c", "b", "a")


def read_ratings_text(directory, text):
    (directory / "ratings").write_text(text, encoding="utf-8")
    return read_ratings(tf_nlm.data.read_lines(directory / "ratings"))


@pytest.mark.parametrize(
    "text",
    [
        ",word1,word2,score\n0,cat,dog,7.5\n1,war,peace,2",
        "score;word1;word2\n7,5;cat;dog\n2;war;peace",
        "cat\tdog\tN\t7.5\t1.1\nwar\tpeace\tN\t2\t0.3",
        "cat dog ７．５\nwar peace ２",
    ],
    ids=["index_column", "rating_first", "extra_columns", "full_width"],
)
def test_read_ratings_finds_columns(tmp_path, text):
    assert read_ratings_text(tmp_path, text) == [("cat", "dog", 7.5), ("war", "peace", 2)]


@pytest.mark.parametrize("rating", ["", "NaN", "n/a", "#DIV/0!", "about 7.5"])
@pytest.mark.parametrize("index", [0, 1])
def test_read_ratings_rejects_missing_rating(tmp_path, rating, index):
    rows = ["war,peace,2,0.3", "king,queen,8,0.1"]
    rows.insert(index, f"cat,dog,{rating},1.1")
    with pytest.raises(ValueError, match=f"line {index + 2}: .* a number in column 3"):
        read_ratings_text(tmp_path, "\n".join(["word1,word2,score,deviation", *rows]))


def test_decomposed_word_finds_composed_vector_in_training_python_and_export(tmp_path):
    composed, decomposed = "\u00fcber", "u\u0308ber"
    lines = [f"{composed} alles", f"{decomposed} alles"]
    vectors = tf_nlm.vectors.glove(lines * 50, width=4, min_count=1, epochs=1, quiet=True)
    assert sorted(vectors.words) == ["alles", composed]
    np.testing.assert_array_equal(vectors[decomposed], vectors[composed])
    served = tf.saved_model.load(tf_nlm.serving.export(vectors, tmp_path))
    embedding = served.signatures["embed"](tf.constant([decomposed]))["embedding"]
    np.testing.assert_array_equal(embedding[0], vectors[composed])
