"""Imports point one way, and our optimizers use nothing that a user's could not."""

import ast
import graphlib
import pathlib
import re

import gradxform as gx

ROOT = pathlib.Path(gx.__file__).parent
LAYERS = ["base", "jaxpr", "storage", "core", "sharding", "tree", "wrappers", "transforms"]


def imports(path):
    """Each name that a file imports from the package, with the folder or file that it is in."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gradxform"):
            yield from ((f"{node.module}.{x.name}".split(".")[1], x.name) for x in node.names)
        elif isinstance(node, ast.Import):
            names = [x.name for x in node.names if x.name.startswith("gradxform.")]
            yield from ((name.split(".")[1], name) for name in names)


def uses():
    graph = {}
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        graph.setdefault(own, set()).update({part for part, _ in imports(path)} - {own})
    return graph


def test_folders_import_in_no_circle():
    graph = uses()
    graphlib.TopologicalSorter(graph).prepare()
    for k, layer in enumerate(LAYERS):
        assert graph[layer] <= set(LAYERS[:k]), layer


def test_optimizers_import_only_public_names():
    public = {*gx.__all__, *gx.extend.__all__}
    for path in (ROOT / "optimizers").rglob("*.py"):
        assert {name for part, name in imports(path) if part != "optimizers"} <= public, path


def test_only_one_file_names_what_is_unstable_in_jax():
    unstable = re.compile(
        r"jax\.(_src|extend|experimental|interpreters)|eval_jaxpr|primitive\.bind"
    )
    found = [path for path in ROOT.rglob("*.py") if unstable.search(path.read_text("utf-8"))]
    assert found == [ROOT / "jaxpr" / "unstable.py"]


def test_there_is_one_piece_of_ambient_state():
    ambient = re.compile("contextvars|threading|make_user_context")
    found = [path for path in ROOT.rglob("*.py") if ambient.search(path.read_text("utf-8"))]
    assert found == [ROOT / "base" / "settings.py"]
