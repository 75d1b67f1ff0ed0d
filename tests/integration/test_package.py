"""Installation, docstrings and documentation examples."""

import inspect
import re
import shutil
import sys
import sysconfig

import keras
import pytest

import tf_nlm
from tests.helpers.generated_media import write_image, write_recordings
from tests.helpers.support import ROOT, run_command, run_python

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
PAGE_MARKERS = {
    "docs/bert.md": pytest.mark.network,
    "docs/captions.md": pytest.mark.network,
    "docs/fine-tuning.md": pytest.mark.network,
    "docs/gpt.md": pytest.mark.network,
    "docs/word-vectors.md": pytest.mark.dataset,
}
CHECK_CODE = """
import socket, sys, warnings
socket.socket.connect = None  # Offline.
with warnings.catch_warnings(record=True) as caught:
    import tf_nlm
    score = tf_nlm.zoo.load("rnnlm-ptb").score(["Sales fell."])[0]
assert tf_nlm.__file__.startswith(sys.argv[1]), tf_nlm.__file__
assert str(tf_nlm.zoo.registry.BUNDLED_DIRECTORY).startswith(sys.argv[1])
print(tf_nlm.ops.dispatch.get_fallback_reason(), len(caught), score, sep="\\n")
"""


def test_import_does_not_load_numpy():
    assert run_python("import sys, tf_nlm; print('numpy' in sys.modules)").stdout == "False\n"


def test_public_names_have_docstrings():
    packages = [getattr(tf_nlm, name) for name in tf_nlm.__all__]
    missing = [package.__name__ for package in packages if not package.__doc__]
    for item in (getattr(package, name) for package in packages for name in package.__all__):
        # Python generates a docstring of this form for a named tuple or a dataclass.
        if callable(item) and (not item.__doc__ or item.__doc__.startswith(f"{item.__name__}(")):
            missing.append(item.__name__)
        bases = [x for x in getattr(item, "__mro__", []) if x.__module__.startswith("tf_nlm")]
        for name in {name for base in bases for name in vars(base)} - {*dir(keras.Model)}:
            members = [vars(base)[name] for base in item.__mro__ if name in vars(base)]
            is_method = inspect.isfunction(members[0]) or isinstance(
                members[0], property | classmethod
            )
            if is_method and name[0] != "_" and not any(x.__doc__ for x in members):
                missing.append(f"{item.__name__}.{name}")
    assert not missing


def test_demo_prints_scores_and_continuations():
    output = run_command(sys.executable, ROOT / "examples/demo.py", env={"TF_NLM_DATA": "/nowhere"})
    assert len(re.findall(r"-\d+\.\d\d  The", output.stdout)) == 3
    assert len(re.findall(r"\.\.\. \w+", output.stdout)) == 3


@pytest.mark.parametrize("page", [pytest.param(x, marks=PAGE_MARKERS.get(x, ())) for x in PAGES])
def test_docs_examples_run(page, lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_NLM_CACHE", str(tmp_path / "cache"))
    for name in ("my.txt", "dev.txt"):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    write_image(tmp_path / "my.jpg")
    write_recordings(tmp_path / "recordings.csv", ["marvin", "other"], 4)
    shutil.copy(tmp_path / "marvin_0.wav", tmp_path / "my.wav")
    text = (ROOT / page).read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES)
def test_docs_links_resolve(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    for link in re.findall(r"\]\(([\w./-]+)[)#]", text):
        assert ((ROOT / page).parent / link).exists(), link


@pytest.fixture(scope="module")
def source_repository(tmp_path_factory):
    """A repository of the files that git does not ignore."""
    directory = tmp_path_factory.mktemp("source")
    for name in run_command(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run_command("git", *command, cwd=directory)
    return directory


def install_and_check(requirement, directory, *options, env=None):
    """Installs into a new venv that reuses the dependencies, but not the editable tf_nlm."""
    run_command(sys.executable, "-m", "venv", directory / "env")
    (packages,) = (directory / "env/lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = [
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--ignore-installed",
        "--prefix",
        directory / "env",
    ]
    run_command(sys.executable, *install, *options, requirement, env=env, cwd=directory)
    return run_command(
        directory / "env/bin/python", "-c", CHECK_CODE, packages, cwd=directory
    ).stdout.splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("distribution_type", ["wheel", "sdist", "git"])
def test_install_works_outside_checkout(source_repository, rnnlm, tmp_path, distribution_type):
    requirement, options = f"git+{source_repository.as_uri()}", []
    if distribution_type != "git":
        run_command(
            sys.executable,
            "-m",
            "build",
            f"--{distribution_type}",
            "--no-isolation",
            "--outdir",
            tmp_path / "dist",
            source_repository,
        )
        (requirement,), options = (tmp_path / "dist").iterdir(), ["--no-build-isolation"]
    reason, warning_count, score = install_and_check(requirement, tmp_path, *options)
    assert (reason, warning_count) == ("None", "0")
    assert float(score) == pytest.approx(rnnlm.score(["Sales fell."])[0], rel=1e-5)


@pytest.mark.slow
def test_install_without_compiler_uses_portable_ops(source_repository, rnnlm, tmp_path):
    env = {"CXX": "no-such-compiler", "TF_NLM_REQUIRE_NATIVE": ""}
    reason, warning_count, score = install_and_check(
        f"git+{source_repository.as_uri()}", tmp_path, "--no-build-isolation", env=env
    )
    assert "were not built" in reason
    assert warning_count == "1"
    assert float(score) == pytest.approx(rnnlm.score(["Sales fell."])[0], rel=1e-5)
