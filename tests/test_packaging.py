"""pyproject.toml, the lock file, .python-version and the Dockerfile agree with each other and with the source."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES = PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
GROUPS = PYPROJECT["dependency-groups"]
LOCK_TEXT = (ROOT / "requirements.lock").read_text()
FIRST_PARTY_MODULES = {"benchmarks", "scoreline", "scoreline_schema", "scoreline_training", "tests"}
# The distributions of modules that the tests' environment lacks, where the two names differ.
BENCHMARK_DISTRIBUTIONS = {"fasttext": ["fasttext-community"], "sklearn": ["scikit-learn"]}


def find_third_party_imports(directory):
    modules = set()
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - FIRST_PARTY_MODULES


@pytest.mark.parametrize(
    ("directory", "optional_requirements"),
    [
        ("schema", []),
        ("worker", ["polars"]),  # imported only by `to_polars`, whose caller has it
        ("examples", []),
        ("training", EXTRAS["train"]),
        ("tests", EXTRAS["train"] + EXTRAS["test"]),
        ("benchmarks", EXTRAS["train"] + EXTRAS["bench"] + GROUPS["bench-no-deps"]),
    ],
)
def test_every_imported_package_is_declared(directory, optional_requirements):
    declared = {canonicalize_name(Requirement(line).name) for line in DEPENDENCIES + optional_requirements}
    distributions = packages_distributions() | BENCHMARK_DISTRIBUTIONS
    undeclared = [
        module
        for module in find_third_party_imports(ROOT / directory)
        if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module])))
    ]
    assert undeclared == []


def test_the_lock_file_satisfies_pyproject():
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", LOCK_TEXT, re.MULTILINE))
    for requirement in map(Requirement, sum(EXTRAS.values(), DEPENDENCIES + GROUPS["cuda"])):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin is not None and pin in requirement.specifier, f"{requirement} is locked to {pin}. Run scripts/lock."


def test_the_lock_file_contains_only_versions():
    assert "://" not in LOCK_TEXT
    for line in LOCK_TEXT.splitlines():
        assert re.fullmatch(r"#.*|[\w.-]+==[\w.]+( ; .*)?", line)


def test_one_python_version_is_used_everywhere():
    version = (ROOT / ".python-version").read_text().strip()
    assert version == f"{sys.version_info.major}.{sys.version_info.minor}"
    assert version in SpecifierSet(PYPROJECT["project"]["requires-python"])
    assert re.findall(r"^FROM python:([\d.]+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == [version]


def test_the_docker_context_includes_every_copied_path():
    included = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    sources = re.findall(r"^COPY (.*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert set(" ".join(sources).split()) == included
