import collections
import json
import random

import numpy as np
import pytest

import tf_nlm
from tf_nlm.training.vectors import VectorCheckpoint
from tf_nlm.vectors import cooccurrence, corpus, glove, word2vec, word2vec_training

TOPICS = [[f"{letter}{number}" for number in range(8)] for letter in "abcde"]


@pytest.fixture(scope="module")
def text():
    """Lines that are each mostly from one topic, with a neutral word as the separator."""
    rng = random.Random(0)
    words = [word for topic in TOPICS for word in topic]
    return [" the ".join(rng.choices(rng.choice(TOPICS) * 20 + words, k=8)) for _ in range(1500)]


def assert_neighbors_match_topics(vectors):
    for topic in TOPICS:
        assert {word for word, _ in vectors.most_similar(topic[0], topn=7)} == set(topic[1:])


@pytest.mark.parametrize("cbow", [False, True])
@pytest.mark.parametrize("hierarchical", [False, True])
def test_word2vec_clusters_topics(path, text, cbow, hierarchical):
    vectors = word2vec(text, 20, 3, cbow=cbow, hierarchical=hierarchical, sample=0.01)
    assert (len(vectors), vectors.width, vectors.words[0]) == (41, 20, "the")
    assert_neighbors_match_topics(vectors)


def test_glove_clusters_topics(path, text):
    assert_neighbors_match_topics(glove(text, 10, 60))


@pytest.mark.parametrize("train", [word2vec, glove])
def test_training_is_deterministic_across_source_types(train, text, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(("\ufeff" + "\r\n".join(text)).encode())
    sources = text, str(file), iter(text), [line.split() for line in text]
    first, *others = (train(source, 8, 1, threads=1).vectors for source in sources)
    for other in others:
        np.testing.assert_array_equal(first, other)
    assert not np.array_equal(first, train(text, 8, 1, threads=1, seed=1).vectors)


@pytest.mark.parametrize("conventions", ["natural", "letters", "treebank", "spaces"])
def test_encoded_corpus_matches_word_tokenizer(lines, conventions, monkeypatch):
    monkeypatch.setattr("tf_nlm.text.chunking.MAX_CACHE_ENTRIES", 3)
    monkeypatch.setattr("tf_nlm.text.chunking.CHUNK_LENGTH", 1000)
    lines = [*lines, " ".join(lines * 40), "", "once"]
    split = tf_nlm.text.WordTokenizer.train(lines, conventions=conventions).split
    expected = [
        (word, line_number) for line_number, line in enumerate(lines) for word in split(line)
    ][:-1]
    monkeypatch.setattr("tf_nlm.data.stream.BLOCK_SIZE", 1000)
    encoded_corpus = corpus.EncodedCorpus(lines, conventions, 2, 100)
    ids, line_numbers = map(np.concatenate, zip(*encoded_corpus.iterate_chunks(), strict=True))
    assert [
        (encoded_corpus.words[i], line_number)
        for i, line_number in zip(ids, line_numbers, strict=True)
    ] == expected
    counts = collections.Counter(word for word, _ in expected).most_common()
    assert list(zip(encoded_corpus.words, encoded_corpus.counts, strict=True)) == counts


def test_sample_windows_varies_size_within_line():
    lines = np.repeat([7, 8, 11], [1, 4000, 3])
    starts, stops = word2vec_training.sample_windows(lines, 4, np.random.default_rng(0))
    assert (lines[starts] == lines).all()
    assert (lines[stops - 1] == lines).all()
    sizes = np.bincount((stops - starts)[5:-7])
    assert np.flatnonzero(sizes).tolist() == [3, 5, 7, 9]
    assert sizes[3::2].min() > 900


def test_keep_probabilities_match_gensim():
    from gensim.models import Word2Vec

    counts = np.array([9000, 900, 90, 9, 1])
    reference = Word2Vec(min_count=1, sample=1e-3)
    reference.build_vocab_from_freq({str(word): int(count) for word, count in enumerate(counts)})
    expected = [reference.wv.get_vecattr(str(word), "sample_int") / 2**32 for word in range(5)]
    np.testing.assert_allclose(
        word2vec_training.compute_keep_probabilities(counts, 1e-3), expected, 1e-6
    )
    assert (word2vec_training.compute_keep_probabilities(counts, 0) == 1).all()


@pytest.mark.parametrize(("pairs_in_memory", "chunk"), [(10**6, 10**6), (500, 3)])
def test_count_pairs_weights_by_distance_at_any_memory_limit(
    text, tmp_path, monkeypatch, pairs_in_memory, chunk
):
    monkeypatch.setattr(cooccurrence, "MAX_PAIRS_IN_MEMORY", pairs_in_memory)
    monkeypatch.setattr("tf_nlm.data.stream.BLOCK_SIZE", chunk)
    expected = collections.Counter()
    for words in map(str.split, text[:60]):
        for index, word in enumerate(words):
            for distance, other in enumerate(words[index + 1 : index + 5], start=1):
                expected[frozenset([word, other])] += 1 / distance
    encoded_corpus = corpus.EncodedCorpus(text[:60], "spaces", 1, 100)
    shards = cooccurrence.count_pairs(encoded_corpus, 4, tmp_path)
    assert (len(shards) > 1) == (pairs_in_memory == 500)
    records = np.concatenate(
        [np.fromfile(shard, cooccurrence.COOCCURRENCE_DTYPE) for shard in shards]
    )
    assert len(records) == len(expected)
    actual = {frozenset(encoded_corpus.words[i] for i in ids): count for ids, count in records}
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("train", [word2vec, glove])
def test_training_errors_describe_invalid_input(train, text):
    for source, options, message in [
        (["a b c"], {}, "lower min_count"),
        (["a", "b"] * 9, {}, "nothing to learn"),
        (text, {"window": 65}, "window must be a whole number from 1 to 64"),
        (text, {"width": 2.5}, "width must be"),
        (text, {"learning_rate": 0}, "learning_rate must be"),
        (text, {"learning_rate": 1e30}, "diverged"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(source, **options)
    with pytest.raises(FileNotFoundError, match="no such file"):
        train("a sentence in place of a path")


@pytest.mark.parametrize("recipe", ["word2vec-enwiki", "glove-enwiki"])
def test_cli_trains_exports_and_queries_vectors(cli, text, tmp_path, recipe):
    file, output_directory = tmp_path / "text.txt", tmp_path / "vectors"
    file.write_text("\n".join(text))
    command = ["train", recipe, "--train", file, "--out", output_directory]
    assert "does not apply" in cli(*command, "--batch-size", 2, status=2).err
    assert "did you mean 'window'" in cli(*command, "--set", "network.windw=2", status=2).err
    extra_arguments = ["--set", "sample=0.01"] if recipe == "word2vec-enwiki" else ["--epochs", 60]
    cli(*command, "--set", "width=10", *extra_arguments)
    assert "holds another model already" in cli(*command, status=2).err
    assert tf_nlm.training.load_recipe(output_directory).task["most_words"] == 0
    cli("export", output_directory, tmp_path / "vectors.bin")
    output_lines = cli("similar", tmp_path / "vectors.bin", "a0", "", "--top-k", 7).out.splitlines()
    assert [set(json.loads(line)) for line in output_lines] == [set(TOPICS[0][1:]), set()]
    (answer,) = json.loads(cli("analogy", output_directory, "a0", "b0", "a1").out)
    assert answer in TOPICS[1]
    assert (
        "'A0' has no vector; did you mean 'a0'"
        in cli("similar", output_directory, "A0", status=2).err
    )


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("word2vec-enwiki", {}), ("word2vec-enwiki", {"hierarchical": True}), ("glove-enwiki", {})],
)
def test_train_resumes_word_vectors_after_the_last_epoch(
    recipe, options, text, tmp_path, monkeypatch
):
    saved_epochs, save_epoch = [], VectorCheckpoint.save_epoch

    def run_training(name, lines=text):
        overrides = {"width": 8, "epochs": 4, "network.threads": 1}
        overrides |= {f"network.{key}": value for key, value in options.items()}
        return tf_nlm.training.train(
            recipe, tmp_path / name, train=iter(lines), overrides=overrides
        )

    def save_and_interrupt(self, epoch_count, arrays):
        save_epoch(self, epoch_count, arrays)
        saved_epochs.append(epoch_count)
        if epoch_count in (2, 4):
            raise KeyboardInterrupt

    expected = run_training("uninterrupted")
    monkeypatch.setattr(VectorCheckpoint, "save_epoch", save_and_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            run_training("out")
    with pytest.raises(ValueError, match="another recipe or other text"):
        run_training("out", text[::-1])
    manifest = run_training("out")
    assert manifest.checksums == expected.checksums
    assert run_training("out") == manifest
    assert saved_epochs == [1, 2, 3, 4]
    assert not (tmp_path / "out/training.checkpoint").exists()
