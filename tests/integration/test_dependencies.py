"""The requirements in pyproject.toml against the package's imports and the target platforms."""

import ast
import importlib.metadata
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = {canonicalize_name(x.name): x for x in map(Requirement, PROJECT["dependencies"])}
OPTIONAL_MODULES = {"jax", "tensorboard"}  # Imported only on that backend, or if installed.


def find_imported_modules():
    for path in (ROOT / "tf_nlm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_imported_package_is_required():
    distributions = importlib.metadata.packages_distributions()
    modules = {*find_imported_modules()} - {*sys.stdlib_module_names, *OPTIONAL_MODULES, "tf_nlm"}
    undeclared = [
        module
        for module in sorted(modules)
        if not REQUIREMENTS.keys() & map(canonicalize_name, distributions.get(module, []))
    ]
    assert not undeclared


@pytest.mark.parametrize(
    ("platform", "expected"), [("linux", True), ("darwin", True), ("win32", False)]
)
def test_tensorflow_text_is_required_only_where_it_has_a_wheel(platform, expected):
    assert REQUIREMENTS["tensorflow-text"].marker.evaluate({"sys_platform": platform}) == expected


@pytest.mark.parametrize("name", ["keras", "tensorflow"])
def test_package_with_private_api_use_is_pinned_to_installed_minor_version(name):
    major, minor, *_ = importlib.metadata.version(name).split(".")
    assert str(REQUIREMENTS[name].specifier) == f"=={major}.{minor}.*"
