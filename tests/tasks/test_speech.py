import itertools
import json

import keras
import numpy as np
import pytest
import scipy.signal
import soundfile
import tensorflow as tf

import tf_nlm
from tests.helpers.generated_media import create_sweep, write_recordings
from tests.helpers.support import assert_builtin_ops, get_fsdd_path
from tf_nlm.data import Sound
from tf_nlm.data.media import read_sound
from tf_nlm.data.mixing import Mixer, create_noise
from tf_nlm.decoding.ctc import compute_ctc_losses, decode_ctc
from tf_nlm.layers import LogMel, SpecAugment
from tf_nlm.serving.media import read_wav

WAV_FORMATS = [
    (8000, 1, "PCM_U8", "WAV"),
    (11_025, 1, "PCM_16", "WAV"),
    (16_000, 2, "FLOAT", "WAV"),
    (22_050, 1, "PCM_32", "WAV"),
    (44_100, 2, "PCM_24", "WAV"),
    (48_000, 6, "PCM_16", "WAVEX"),
    (96_000, 1, "DOUBLE", "WAV"),
]
TRANSCRIPT = "three seven one seven"


@pytest.fixture(scope="module")
def recognizer():
    return tf_nlm.zoo.load("ctc-fsdd")


@pytest.fixture(scope="module")
def detector():
    return tf_nlm.zoo.load("trigger-fsdd")


@pytest.fixture(scope="module")
def utterance():
    """The samples of `TRANSCRIPT`, and the seconds at which its sevens end."""
    clips = [read_sound(get_fsdd_path(f"{digit}_jackson_0")).samples for digit in (3, 7, 1, 7)]
    chunks = [chunk for clip in clips for chunk in (np.zeros(2000), clip)]
    return np.concatenate(chunks), np.cumsum(list(map(len, chunks)))[3::4] / 8000


def write_formats(source_samples, directory):
    paths = []
    for sample_rate, channels, subtype, container in WAV_FORMATS:
        samples = scipy.signal.resample_poly(source_samples, sample_rate, 8000)
        paths.append(directory / f"{sample_rate}.wav")
        soundfile.write(
            paths[-1], np.tile(samples[:, None], channels), sample_rate, subtype, format=container
        )
    return paths


@pytest.fixture(scope="module")
def speech_files(utterance, tmp_path_factory):
    return write_formats(utterance[0], tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module")
def sweep_files(tmp_path_factory):
    return write_formats(create_sweep(2), tmp_path_factory.mktemp("sweeps"))


@pytest.fixture
def invalid_files(sweep_files, tmp_path):
    wav_bytes = sweep_files[1].read_bytes()
    contents = {
        "cut": wav_bytes[:5000],
        "header": wav_bytes[:30],
        "text": b"Hello" * 20,
        "empty": b"",
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.wav").write_bytes(content)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    return [tmp_path / f"{name}.wav" for name in (*contents, "nan")]


def test_log_mel_matches_tf_signal():
    samples = (create_sweep(2) + 0.1).astype("float32")
    frames = tf.signal.frame(samples, 200, 80)
    frames = (frames - tf.reduce_mean(frames, 1, True)) * tf.signal.hann_window(200)
    power = tf.abs(tf.signal.rfft(frames, [256]) / 100) ** 2
    bands = power @ tf.signal.linear_to_mel_weight_matrix(40, 129, 8000, 60, 3800)
    actual = LogMel(40, 3800)(samples, rate=8000)
    np.testing.assert_allclose(actual, np.log(bands + 1e-10), atol=0.01)


@pytest.mark.dataset
def test_features_are_nearly_independent_of_sample_rate(recognizer, utterance, speech_files):
    expected = recognizer.features(Sound(utterance[0], 8000))
    for path in speech_files[1:]:
        assert np.abs(recognizer.features(path) - expected).mean() < 0.03
    int16_samples = (utterance[0] * 32768).astype(np.int16)
    np.testing.assert_allclose(recognizer.features(Sound(int16_samples, 8000)), expected, atol=1e-4)


def test_spec_augment_drops_bands_and_steps_in_training_only():
    layer, ones = SpecAugment(0.3, 0.2), np.ones((200, 50, 3, 40), "float32")
    augmented = layer(ones, training=True).numpy()
    assert augmented.max(axis=(2, 3)).mean() == pytest.approx(0.8, abs=0.02)
    assert 0.65 < augmented.max(axis=(1, 2)).mean() < 0.85
    assert np.min(layer(ones)) == 1


def test_ctc_loss_equals_sum_over_all_alignments(path):
    logits = np.random.default_rng(1).normal(size=(20, 6, 3)).astype("float32")
    mask, probabilities, blank = (
        np.arange(6) < np.full((20, 1), 5),
        tf.nn.softmax(logits).numpy(),
        1,
    )
    totals = {}
    for steps in itertools.product(range(3), repeat=5):
        text = tuple(token for token, _ in itertools.groupby(steps) if token != blank)
        totals[text] = totals.get(text, 0) + probabilities[:, range(5), steps].prod(axis=1)
    for text in [(0, 0, 2), ()]:
        losses = compute_ctc_losses(np.tile([*text, -100], (20, 1)), logits, mask, blank)
        np.testing.assert_allclose(losses, -np.log(totals[text]), rtol=1e-5)
    best = [max(totals, key=lambda text: totals[text][row]) for row in range(20)]
    beam_results, greedy = (
        [tuple(row[row >= 0]) for row in decode_ctc(logits, mask, blank, num_beams).numpy()]
        for num_beams in (64, 1)
    )
    assert beam_results == best != greedy


@pytest.mark.parametrize("num_beams", [1, 4])
def test_ctc_decoding_keeps_repeated_characters(num_beams):
    tokenizer = tf_nlm.text.WordTokenizer.train(["hello"], conventions="characters")
    steps = [
        tokenizer.eos_id if x == "-" else tokenizer.convert_token_to_id(x) for x in "hh-ell-lo▁▁-o"
    ]
    logits = 9 * np.eye(tokenizer.vocabulary_size, dtype="float32")[None, steps]
    (ids,) = decode_ctc(logits, np.ones((1, len(steps)), bool), tokenizer.eos_id, num_beams).numpy()
    assert tokenizer.decode(ids[ids >= 0]) == "hello o"


def test_impossible_alignment_error_includes_path(recognizer, sweep_files):
    with pytest.raises(ValueError, match=r"8000\.wav is too short"):
        recognizer.dataset(sweep_files[:1], ["three " * 20])


def test_mixer_uses_each_recording_once_with_timestamps():
    tone = np.pad(np.sin(np.arange(1600.0)), 800)
    mixer = Mixer([Sound(tone, 8000), Sound(tone, 16_000)] * 10, map(str, range(20)), 3)
    streams = mixer.streams(distorted=False)
    assert sorted(int(word.text) for x in streams for word in x.words) == list(range(20))
    for (samples, sample_rate), words in streams:
        is_inside = np.zeros(len(samples), bool)
        for word in words:
            is_inside[round(word.start * sample_rate) : round(word.end * sample_rate)] = True
        assert np.abs(samples[is_inside]).mean() > 0.5 > np.abs(samples[~is_inside]).max()
    first, second = (mixer.streams(np.random.default_rng(seed)) for seed in (1, 2))
    assert len(first) == len(second)
    assert [x.words for x in first] != [x.words for x in second]


@pytest.mark.dataset
def test_transcribe_accepts_common_wav_formats(recognizer, speech_files):
    assert (
        recognizer.transcribe(speech_files)
        == recognizer.transcribe(speech_files, 4)
        == [TRANSCRIPT] * len(speech_files)
    )


@pytest.mark.dataset
def test_recognizer_matches_published_error_rate(recognizer):
    sounds, texts = zip(*tf_nlm.data.load("fsdd", "test"), strict=True)
    pairs = [stream.pair for stream in Mixer(sounds, texts, 7).streams(distorted=False)]
    error_rate = recognizer.measure(*zip(*pairs, strict=True)).word_error_rate
    assert error_rate == tf_nlm.zoo.info("ctc-fsdd").scores["test"]["word_error_rate"] <= 0.03


@pytest.mark.dataset
def test_detector_meets_recall_and_false_alarm_targets(detector):
    scores = detector.measure(*zip(*tf_nlm.data.load("fsdd", "test"), strict=True))
    assert vars(scores) == tf_nlm.zoo.info("trigger-fsdd").scores["test"]
    assert scores.recall >= 0.95
    assert scores.false_alarms <= scores.other_words / 100


def test_silence_and_noise_give_no_output(recognizer, detector):
    random = np.random.default_rng(5)
    silent = [np.zeros(0), np.zeros(1), np.zeros(80_000)]
    noisy = [create_noise(80_000, random) * level for level in (1e-4, 1e-3, 0.01, 0.1, 0.3)]
    sounds = [Sound(samples, 8000) for samples in (*silent, *noisy)]
    assert recognizer.transcribe(sounds) == [""] * 8
    assert list(map(detector.detect, sounds)) == [[]] * 8


@pytest.mark.parametrize("format_index", [1, 4])
@pytest.mark.dataset
def test_chunked_detection_matches_single_pass(detector, utterance, speech_files, format_index):
    times, (samples, sample_rate) = (
        detector.detect(speech_files[format_index]),
        soundfile.read(speech_files[format_index]),
    )
    np.testing.assert_allclose(times, utterance[1], atol=0.2)
    split_indices = np.sort(np.random.default_rng(0).integers(len(samples), size=150))
    listener = detector.listen(sample_rate)
    detections = [
        time for chunk in np.split(samples, [0, *split_indices]) for time in listener.hear(chunk)
    ]
    assert detections + listener.finish() == times


def test_invalid_file_error_includes_path(recognizer, detector, invalid_files, tmp_path):
    for path in (*invalid_files, tmp_path / "gone.wav", tmp_path):
        for call in (detector.detect, lambda path: recognizer.transcribe([path])):
            with pytest.raises((ValueError, FileNotFoundError), match=path.name):
                call(path)


def test_graph_wav_reader_matches_libsndfile(sweep_files, tmp_path):
    piped = tmp_path / "piped.wav"  # With a chunk of odd size, and no length.
    header, data_chunk = sweep_files[1].read_bytes().split(b"data", 1)
    piped.write_bytes(header + b"junk\x03\0\0\0abc\0data\xff\xff\xff\xff" + data_chunk[4:])
    for path in (*sweep_files, piped):
        samples, sample_rate, status = read_wav(tf.constant(path.read_bytes()), 60)
        assert (status, sample_rate) == ("ok", read_sound(path).rate)
        np.testing.assert_allclose(samples, read_sound(path).samples, atol=1e-6)
    assert read_wav(tf.constant(sweep_files[0].read_bytes()), 1)[2] == "longer than 1 seconds"


@pytest.mark.parametrize("name", ["ctc-fsdd", "trigger-fsdd"])
@pytest.mark.dataset
def test_export_accepts_wav_bytes_and_isolates_invalid_rows(
    name, speech_files, invalid_files, serve, tmp_path
):
    model = tf_nlm.zoo.load(name)
    export_directory = tf_nlm.serving.export(model, tmp_path / "export")
    assert_builtin_ops(export_directory)
    served = serve(
        export_directory, "serving_default", [speech_files[0], speech_files[4], *invalid_files]
    )
    error_statuses = ["truncated", "truncated", "not a WAV file", "not a WAV file", "not finite"]
    assert served["status"] == ["ok", "ok", *error_statuses]
    if name == "ctc-fsdd":
        assert served["text"] == [TRANSCRIPT] * 2 + [""] * 5
    else:
        assert served["count"] == ["2"] * 2 + ["0"] * 5
        expected = model.detect(speech_files[0]) + model.detect(speech_files[4])
        times = np.float32(served["times"]).reshape(7, -1)[:2, :2]
        np.testing.assert_allclose(times.ravel(), expected, atol=1e-4)


@pytest.mark.dataset
def test_cli_transcribes_and_detects(cli, speech_files, invalid_files, detector):
    list_path = speech_files[0].with_name("list.txt")
    list_path.write_text(f"{speech_files[0].name}\r\n\r\n{speech_files[1]}")
    assert (
        cli("transcribe", "ctc-fsdd", "--file", list_path).out == f"{TRANSCRIPT}\n\n{TRANSCRIPT}\n"
    )
    assert json.loads(cli("detect", "trigger-fsdd", speech_files[0]).out) == detector.detect(
        speech_files[0]
    )
    assert "cut.wav is truncated" in cli("detect", "trigger-fsdd", invalid_files[0], status=2).err


@pytest.mark.parametrize(
    ("recipe", "epochs"),
    [("ctc", 3), ("trigger", 3), pytest.param("attention", 10, marks=pytest.mark.slow)],
)
def test_recipe_trains_on_recording_list(recipe, epochs, cli, tmp_path, serve):
    list_path = write_recordings(tmp_path / "my.csv", ["One", "Two"], 10)
    paths = [tmp_path / "Two_0.wav", tmp_path / "One_1.wav"]
    word_options = ["--set", "word=two"] if recipe == "trigger" else []
    output_directory = tmp_path / "run"
    cli(
        "train",
        f"{recipe}-fsdd",
        "--train",
        list_path,
        "--out",
        output_directory,
        "--epochs",
        epochs,
        *word_options,
    )
    losses = tf_nlm.zoo.info(output_directory).training["valid_losses"]
    assert losses[-1] < losses[0]
    assert json.loads(cli("evaluate", output_directory, list_path, "--json").out).keys() == (
        tf_nlm.zoo.info(output_directory).scores["valid"].keys()
    )
    model = tf_nlm.zoo.load(output_directory)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    ((inputs, _), *_) = model.create_batch_generator(paths[:1], ["Two"], 1)(None)
    np.testing.assert_array_equal(loaded(inputs), model(inputs))
    if recipe == "attention":
        export_directory = tf_nlm.serving.export(model, tmp_path / "export")
        assert serve(export_directory, "serving_default", paths)["text"] == model.transcribe(paths)
        with pytest.raises(ValueError, match="sound 0 is longer than the 60 seconds"):
            model.transcribe([Sound(np.zeros(800_000), 8000)])
