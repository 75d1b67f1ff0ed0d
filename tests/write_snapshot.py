"""Writes a release's snapshot: `python -m tests.write_snapshot tests/stored/release-VERSION`."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import soundfile
from PIL import Image

import tf_nlm
from tests import test_stored_names as snapshot_test
from tests.stored_inputs import create_tone, record_training_steps
from tf_nlm import layers, models, tasks, text, zoo

LINES = ["Ada saw Rome", "In Rome is Ada", "Bob left Oslo", "hi lo", "Oslo saw Bob", "Ada left"]
TAGS = {"Ada": "B-PER", "Bob": "B-PER", "Rome": "B-LOC", "Oslo": "B-LOC"}
TAG_NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
BLOCKS = {"width": 4, "num_layers": 1, "num_heads": 2, "feedforward_width": 6}
TOKENIZERS = ["BytePairTokenizer", "SpellingTokenizer", "WordPieceTokenizer", "WordTokenizer"]
EXPORTED_MODELS = [
    *("gpt", "elman", "masked", "bidirectional", "embedder", "classifier", "tagger"),
    *("translator", "captioner", "listener", "recognizer", "detector"),
]
INTERRUPTED_STEP = 2
TRAINING = "[training]\nepochs = 1\nbatch_size = 2\nsequence_length = 4\n"
DECODER = (
    '[network.decoder]\nname = "RecurrentDecoder"\ncell = "elman"\nwidth = 4\nnum_layers = 1\n'
    "embedding_width = 4\nkey_width = 4\ndropout = 0.2\n"
)
BIRNN = 'name = "BiRNN"\nwidth = 4\nembedding_width = 4\ndropout = 0.2\n'
SEQ2SEQ = '[task]\nname = "Seq2Seq"\nmax_length = 8\n[network]\nname = "EncoderDecoder"\n'
RECIPES = {
    "language_model": '[network]\nname = "RNN"\nwidth = 4\n' + TRAINING,
    "classifier": '[task]\nname = "Classifier"\n[network]\nname = "BERT"\nwidth = 4\n'
    "num_layers = 1\nnum_heads = 2\nmax_length = 16\n" + TRAINING,
    "tagger": '[task]\nname = "Tagger"\n[network]\n' + BIRNN + TRAINING,
    "translator": SEQ2SEQ + "[network.encoder]\n" + BIRNN + DECODER + TRAINING,
    "recognizer": '[data]\nconventions = "characters"\n[task]\nname = "SpeechRecognizer"\n'
    '[network]\nname = "AudioRNN"\nwidth = 4\nnum_layers = 1\nnum_bands = 4\n' + TRAINING,
    "fine_tuning": 'init = "models/embedder"\n[task]\nname = "Classifier"\n' + TRAINING,
}


def create_language_models():
    words = text.WordTokenizer.train(LINES)
    dropout = {"dropout": 0.1, "embedding_dropout": 0.1}
    networks = {
        "elman": models.RNN("elman", 4, slow_fraction=0.5, state_dropout=0.1, **dropout),
        "lstm": models.RNN("lstm", 6, projection=4, tied=False, weight_dropout=0.1, **dropout),
        "gru": models.RNN("gru", 4, 2, embedding_width=6, residual=True, **dropout),
        "simplified_gru": models.RNN("simplified_gru", 4),
        "awd_lstm": models.AWDLSTM("lstm", 6, 2, 4),
        "rhn": models.RHN(width=4, depth=2, **dropout),
        "topic_rnn": models.TopicRNN(2, width=4, topic_dropout=0.1),
        "fnn": models.FNN(2, 6, 4, direct=True, **dropout),
        "transformer": models.Transformer(context=4, attention_dropout=0.1, **BLOCKS, **dropout),
        "gpt_post_norm": models.GPT(max_length=16, norm_first=False, tied=False, **BLOCKS),
        "ngram": models.NGram(3),
    }
    cases = {name: tasks.LanguageModel(network, words) for name, network in networks.items()}
    cases["ngram"].adapt(LINES)
    byte_pairs = text.BytePairTokenizer.train(LINES, 260)
    return cases | {"gpt": tasks.LanguageModel(models.GPT(max_length=256, **BLOCKS), byte_pairs)}


def create_text_models():
    words, pieces = text.WordTokenizer.train(LINES), text.WordPieceTokenizer.train(LINES, 60)
    spellings = text.SpellingTokenizer.train(LINES)
    masked = tasks.MaskedLanguageModel(models.BERT(max_length=32, **BLOCKS), pieces, True)
    elmo = tasks.BidirectionalLanguageModel(models.ELMo(4, 6, 1, 2, [2, 3], 1), spellings)
    birnn = models.BiRNN("gru", 4, 1, 4, dropout=0.1, character_width=2, filters=[2])
    transformer = models.TransformerEncoder(**BLOCKS), models.TransformerDecoder(**BLOCKS)
    recurrent = models.BiRNN("lstm", 3, 1, 4), models.RecurrentDecoder("gru", 4, 2, 6, "dot")
    return create_language_models() | {
        "masked": masked,
        "bidirectional": elmo,
        "embedder": tasks.Embedder(models.BagOfWords(4), words, normalize=True),
        "classifier": tasks.Classifier(masked, ["bad", "good"]),
        "recurrent_classifier": tasks.Classifier(
            models.BagOfWords(4), [1, 2, 3], words, recurrent_width=3
        ),
        "tagger": tasks.Tagger(birnn, TAG_NAMES, spellings),
        "recurrent_tagger": tasks.Tagger(elmo, TAG_NAMES, frozen=True, recurrent_width=3),
        "translator": tasks.Seq2Seq(models.EncoderDecoder(*transformer, True), words, max_length=8),
        "recurrent_translator": tasks.Seq2Seq(models.EncoderDecoder(*recurrent), words, pieces),
    }


def create_audio_models():
    letters = text.WordTokenizer.train(["hi lo"], conventions="characters")
    options = {"num_bands": 4, "dropout": 0.1, "band_share": 0.1, "time_share": 0.1}
    network = models.EncoderDecoder(
        models.AudioRNN("gru", 4, 1, **options), models.RecurrentDecoder("lstm", 4, 1, 4, "none")
    )
    one_way = models.AudioRNN("lstm", 4, 1, False, **options)
    return {
        "listener": tasks.Seq2Seq(network, letters, max_length=8),
        "recognizer": tasks.SpeechRecognizer(models.AudioRNN("lstm", 4, 1, **options), letters),
        "detector": tasks.TriggerWordDetector(one_way, "hi"),
    }


def create_image_models():
    def create_captioner(**options):
        resnet = models.ResNet([1, 1], width=2, image_size=32, **options)
        decoder = models.RecurrentDecoder("lstm", 4, 1, 4, key_width=4, dropout=0.1)
        network = models.EncoderDecoder(resnet, decoder)
        return tasks.Seq2Seq(network, text.WordTokenizer.train(LINES), max_length=8)

    return {
        "captioner": create_captioner(),
        "bottleneck_captioner": create_captioner(bottleneck=True, grid=False),
    }


def create_id_models():
    embedding = keras.layers.Embedding(6, 4)
    tied_body = keras.Sequential([embedding, layers.Linear(4)])
    ids = keras.Input((None,), dtype="int32")
    body = keras.Model(ids, layers.LayerNorm()(layers.TokenEmbedding(6, 4)(ids)))
    return {
        "tied_head": tasks.WithVocabularyHead(tied_body, tied_to=embedding),
        "untied_head": tasks.WithVocabularyHead(body, 7),
    }


def create_feature_models():
    counts = [5, 4, 3, 2, 1]
    return {
        "mlp": models.MLP([4, 3], 2, "gaussian", residual=True),
        "perceptron": models.Perceptron(),
        "negative_sampling": keras.Sequential([layers.NegativeSampling(counts, 2)]),
        "hierarchical_softmax": keras.Sequential([layers.HierarchicalSoftmax(counts)]),
    }


def write_model(name, model, modality):
    snapshot_test.compute_model_outputs(model, modality)  # Builds a model that is not a task.
    random = np.random.default_rng(0)
    for weight in model.weights if name != "ngram" else []:
        if weight.dtype == "float32":  # Distinct values identify the variables.
            weight.assign(np.asarray(weight) + random.uniform(-0.3, 0.3, weight.shape))
    path = f"models/{name}.keras"
    model.save(path)
    arrays = snapshot_test.read_keras_arrays(path)
    record = {
        "modality": modality,
        "variables": snapshot_test.describe_variables(keras.saving.load_model(path), arrays),
        "outputs": snapshot_test.compute_model_outputs(model, modality),
    }
    if modality not in ("ids", "features"):
        directory = zoo.save(model, f"models/{name}")
        record["weight_names"] = sorted(snapshot_test.read_zoo_arrays(directory))
    return record


def write_example_files():
    """Returns the recipe and the examples of each run."""
    labeled = [(line, "yes" if "Ada" in line else "no") for line in LINES * 2]
    tagged = [(line.split(), [TAGS.get(x, "O") for x in line.split()]) for line in LINES * 2]
    pairs = [(line, " ".join(line.split()[::-1])) for line in LINES] * 2
    files = {
        "lines.txt": LINES,
        "labeled.csv": ["text,label", *map(",".join, labeled)],
        "tagged.conll": [
            "".join(f"{word} {tag}\n" for word, tag in zip(*x, strict=True)) for x in tagged
        ],
        "pairs.csv": ["source,target", *map(",".join, pairs)],
        "sounds.csv": ["file,transcript", "hi.wav,hi", "lo.wav,lo"],
    }
    for name, lines in files.items():
        Path(name).write_text("\n".join(lines) + "\n")
    for name, recipe in RECIPES.items():
        Path(f"{name}.toml").write_text(recipe)
    for word in ("hi", "lo"):
        soundfile.write(f"{word}.wav", *create_tone(word))
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("image.png")
    runs = {
        "lines": ("language_model", "lines.txt"),
        "labeled": ("classifier", labeled),
        "labeled_file": ("classifier", "labeled.csv"),
        "labeled_text_pairs": ("classifier", [(x, i % 2) for i, x in enumerate(pairs)]),
        "tagged": ("tagger", tagged),
        "tagged_file": ("tagger", "tagged.conll"),
        "pairs": ("translator", pairs),
        "pairs_file": ("translator", "pairs.csv"),
        "sounds": ("recognizer", ["hi", "lo"]),
        "sounds_file": ("recognizer", "sounds.csv"),
        "fine_tuning": ("fine_tuning", "labeled.csv"),
    }
    records = {name: {"recipe": x[0], "examples": x[1]} for name, x in runs.items()}
    return json.loads(json.dumps(records))  # Tuples become lists, as the test reads them.


def write_finished_run(name, run):
    manifest = snapshot_test.run_training(name, run)
    return run | {"fingerprint": manifest.training["fingerprint"]}


def write_interrupted_run(name, run):
    with record_training_steps() as steps:
        snapshot_test.run_training(name, run)
    outputs = snapshot_test.compute_model_outputs(zoo.load(f"runs/{name}"), "text")
    shutil.rmtree(f"runs/{name}")
    with contextlib.suppress(KeyboardInterrupt), record_training_steps(INTERRUPTED_STEP):
        snapshot_test.run_training(name, run)
    return run | {"remaining_steps": len(steps) - INTERRUPTED_STEP, "outputs": outputs}


def write_files(export_directory):
    keras.utils.set_random_seed(0)
    runs = write_example_files()
    Path("models").mkdir()
    model_groups = {
        "text": create_text_models(),
        "audio": create_audio_models(),
        "image": create_image_models(),
        "ids": create_id_models(),
        "features": create_feature_models(),
    }
    registered = [x for x in keras.saving.get_custom_objects() if x.startswith("tf_nlm>")]
    names = sorted(name.removeprefix("tf_nlm>") for name in registered) + TOKENIZERS
    return {
        "parameters": {name: snapshot_test.describe_parameters(name) for name in names},
        "models": {
            name: write_model(name, model, modality)
            for modality, group in model_groups.items()
            for name, model in group.items()
        },
        "finished_runs": {name: write_finished_run(name, run) for name, run in runs.items()},
        "interrupted_runs": {
            f"interrupted_{name}": write_interrupted_run(f"interrupted_{name}", runs[name])
            for name in ("labeled_file", "tagged_file", "pairs_file")
        },
        "signatures": {
            name: snapshot_test.describe_signatures(
                zoo.load(f"models/{name}"), export_directory / name
            )
            for name in EXPORTED_MODELS
        },
    }


def write_snapshot(output_directory):
    if (output_directory / "files.tar.xz").exists():
        raise FileExistsError(f"{output_directory} already holds a snapshot")
    with tempfile.TemporaryDirectory() as files, tempfile.TemporaryDirectory() as exports:
        with contextlib.chdir(files):
            snapshot = write_files(Path(exports))
        for path in Path(files).rglob("events.out.*"):  # Their names hold the host's name.
            path.unlink()
        shutil.make_archive(output_directory / "files", "xztar", files, owner="root", group="root")
    (output_directory / "snapshot.json").write_text(json.dumps(snapshot, indent=1) + "\n")
    print(f"wrote {output_directory} with {tf_nlm.__file__}")


if __name__ == "__main__":
    write_snapshot(Path(sys.argv[1]).resolve())
