"""The direction of imports, read from the source. Imports inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("kernels/fusion_kernels", "patterns/fusion_patterns", "fusion_passes")
# Each may import only from itself and from those before it.
LAYERS = (
    "fusion_kernels.cards",
    "fusion_kernels.runtime",
    "fusion_kernels",
    "fusion_patterns.ir",
    "fusion_patterns.graph",
    "fusion_patterns.engine",
    "fusion_patterns.idioms",
    "fusion_patterns",
    "fusion_passes",
)


@pytest.fixture(scope="module")
def imports():
    files = {}
    for package in map(ROOT.joinpath, PACKAGES):
        for file in package.rglob("*.py"):
            name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
            files[name.removesuffix(".__init__")] = file
    return {name: set(imported(ast.parse(file.read_text()), files)) for name, file in files.items()}


def imported(tree, modules):
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imported(node, modules)


def layer(name):
    inside = [each for each in LAYERS if f"{name}.".startswith(f"{each}.")]
    return LAYERS.index(max(inside, key=len)) if inside else -1


def test_there_is_no_circle(imports):
    assert len(imports) > 100
    graphlib.TopologicalSorter(imports).prepare()


def test_imports_point_one_way(imports):
    assert not [(a, b) for a, found in imports.items() for b in found if layer(b) > layer(a)]


def test_only_the_adapter_and_the_command_import_vllm(imports):
    users = [a for a, found in imports.items() if any(b.split(".")[0] == "vllm" for b in found)]
    assert users and all(a.startswith(("fusion_passes.vllm", "fusion_passes.cli")) for a in users)
