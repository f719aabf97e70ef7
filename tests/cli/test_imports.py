"""The command line's modules import one another in one direction only."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import torchimpute.cli


def imports(folder, root):
    """What each module imports of the others: anywhere in it, also in functions and for typing."""
    paths = {}
    for path in folder.rglob("*.py"):
        parts = path.relative_to(folder).with_suffix("").parts
        paths[".".join([root, *parts]).removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                inner = (f"{origin}.{alias.name}" for alias in node.names)
                graph[name] |= {own if own in paths else origin for own in inner}
    return {name: found & paths.keys() for name, found in graph.items()}


def test_no_modules_import_in_a_circle():
    graph = imports(Path(torchimpute.cli.__file__).parent, "torchimpute.cli")
    assert "torchimpute.cli.commands" in graph["torchimpute.cli"]
    TopologicalSorter(graph).prepare()


def test_a_circle_through_a_function_is_seen(tmp_path):
    (tmp_path / "__init__.py").write_text("def run():\n    from . import a\n")
    (tmp_path / "a.py").write_text("from . import run\n")
    with pytest.raises(CycleError):
        TopologicalSorter(imports(tmp_path, "package")).prepare()
