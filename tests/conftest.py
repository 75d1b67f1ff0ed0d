import contextlib
import gc
import os
import random
import shutil
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import huggingface_hub.constants
import hypothesis
import keras
import pytest

import tf_nlm
from tests.helpers.c_api import Runtime
from tests.helpers.support import create_language_model
from tf_nlm.cli import main
from tf_nlm.ops import dispatch

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
# Tracing allocates millions of long-lived objects, which the default threshold keeps rescanning.
gc.set_threshold(50_000)


DATA_DIRECTORY = os.environ.get("TF_NLM_DATA", "")
HAS_DATA = bool(DATA_DIRECTORY) and Path(DATA_DIRECTORY).is_dir()


def pytest_configure(config):
    if os.environ.get("TF_NLM_REQUIRE_DATA") and not HAS_DATA:
        raise pytest.UsageError(f"TF_NLM_DATA must name a directory. Received: {DATA_DIRECTORY!r}")
    config.cache_directory = Path(tempfile.mkdtemp(prefix="tf_nlm_tests_"))
    config.add_cleanup(lambda: shutil.rmtree(config.cache_directory))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides the data sets and the Hub from a test, and its fixtures, unless it has their marker."""
    cache_directory = item.config.cache_directory
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("dataset"):
            patch.setenv("TF_NLM_CACHE", str(cache_directory / "with_data"))
        else:
            patch.setenv("TF_NLM_CACHE", str(cache_directory / "without_data"))
            patch.setenv("TF_NLM_DATA", str(cache_directory / "missing"))
        if not item.get_closest_marker("network"):
            settings = {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(cache_directory / "missing")}
            for name, value in settings.items():
                patch.setenv(name, str(value))
                patch.setattr(huggingface_hub.constants, name, value)
        return (yield)


def pytest_runtest_setup(item):
    if not HAS_DATA and any(map(item.get_closest_marker, ("dataset", "network"))):
        pytest.skip("tests that need a data set or the Hub run only if $TF_NLM_DATA exists")


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(params=["native", "portable"])
def path(request):
    """Runs a test on the native and the portable ops. A missing build is a failure, not a skip."""
    with tf_nlm.ops.use_portable() if request.param == "portable" else contextlib.nullcontext():
        assert (dispatch.get_fallback_reason() is None) == (request.param == "native")
        yield request.param


@pytest.fixture(scope="session")
def lines():
    choose = random.Random(0).choice
    subjects = ["The cat", "A dog", "My aunt", "The old man"]
    endings = ["sat on the mat.", "ate 12 figs, twice!", "sleeps.", "said 你好。"]
    return [f"{choose(subjects)} {choose(endings)}" for _ in range(120)]


@pytest.fixture
def lm(lines):
    return create_language_model(lines)


@pytest.fixture(scope="session")
def trained(lines):
    """Shared, so tests must leave it unchanged."""
    keras.utils.set_random_seed(0)
    model = create_language_model(lines, cell="lstm", num_layers=2, dropout=0.1)
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(model.dataset(lines, 4, 8), epochs=12, verbose=0)
    return model


@pytest.fixture(scope="session")
def rnnlm():
    """Shared, so tests must leave it unchanged."""
    return tf_nlm.zoo.load("rnnlm-ptb")


@pytest.fixture
def text_file(tmp_path, lines):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.fixture
def cli(capsys):
    def run_cli(*arguments, status=0):
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as exit:
            assert exit.code == status  # noqa: PT017
        return capsys.readouterr()

    return run_cli


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    return Runtime(tmp_path_factory.mktemp("c"))
