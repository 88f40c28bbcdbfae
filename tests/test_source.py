"""Rules for the source that no linter checks."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import cdplugin
from tests.support import ROOT

FILES = sorted((ROOT / "cdplugin").rglob("*.py"))


def nodes(kind, files=FILES):
    for file in files:
        yield from ((file, node) for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind))


def test_only_a_harness_adapter_takes_a_namespace_or_an_untyped_dataset():
    ours = [file for file in FILES if not file.is_relative_to(ROOT / "cdplugin/hosts/wilds")]
    parameters = [(file.name, ast.unparse(node)) for file, node in nodes(ast.arg, ours)]
    assert not [found for found in parameters if "Namespace" in found[1] or "dataset: Any" in found[1]]


def test_every_class_has_a_docstring():
    assert not [(file.name, node.name) for file, node in nodes(ast.ClassDef) if not ast.get_docstring(node)]


@pytest.mark.parametrize("name", [name for name in cdplugin.__all__ if name[0].isupper() and name != "UserError"])
def test_a_public_class_explains_its_parameters_and_shows_a_call(name):
    """The parameters are those of docs/api.md, or the members of a class that only a host builds."""
    page = inspect.getdoc(getattr(cdplugin, name))
    (row,) = (line for line in (ROOT / "docs/api.md").read_text().splitlines() if re.match(rf"\| `{name}[(`]", line))
    signature, members = row.split("|")[1:3]
    words = re.findall(r"(\w+)(?:=[^,)]+)?[,)]", signature) or re.findall(r"`(\w+)`", members)
    assert words and "Example:" in page and not [word for word in words if word not in page]


def test_a_sweeps_worker_starts_without_wilds():
    """A run under --wilds_dir must import the checkout's."""
    check = "import sys, cdplugin.sweeps.local_pool, cdplugin.cli.run_expt; print('wilds' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"
