"""Imports run one way, and `import tiledsl` loads nothing that it can do without."""

import ast
import importlib.util

import pytest
from support import ROOT, run_python

BELOW = {
    "errors": set(),
    "ir": {"errors"},
    "frontend": {"errors", "ir"},
    "codegen": {"errors", "ir"},
    "inspection": {"errors", "ir", "codegen"},
    "runtime.simulator": {"errors"},
}
TOP = ["cli", "testing", "kernels"]


def imports(path):
    """The modules of tiledsl that a file imports when it runs, without the `tiledsl.`."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    pending = [ast.parse(path.read_text(encoding="utf-8"))]
    while pending:
        node, names = pending.pop(), []
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (n.removeprefix("tiledsl.") for n in names if n.split(".")[0] == "tiledsl")


def is_in(name, parts):
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def edges(folder):
    for path in (ROOT / folder).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / folder).with_suffix("").parts)
        yield from ((module, name) for name in imports(path))


@pytest.mark.parametrize("part", BELOW)
def test_a_part_imports_only_what_is_below_it(part):
    used = {name for module, name in edges("tiledsl") if is_in(module, [part])}
    assert {name for name in used if not is_in(name, {part, *BELOW[part]})} == set()
    assert used or part == "errors"


def test_nothing_imports_the_command_the_test_helpers_or_the_library():
    users = {module for module, name in edges("tiledsl") if is_in(name, TOP)}
    assert {module for module in users if not is_in(module, TOP)} == {"__main__"}


def test_the_library_uses_only_the_public_language():
    """But for one module, which tells the choice of default tiles what the GPU has."""
    used = {name for module, name in edges("kernels") if module != "_target"}
    assert {name for name in used if not is_in(name, ["kernels"])} == {"tiledsl"}


def test_importing_is_light():
    script = "import sys, tiledsl.testing, tiledsl.kernels, tiledsl.cli; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in run_python("-c", script).stdout.split()}
    heavy = {"pytest", "syrupy", "torch", "llvmlite", "lark", "pygments"}
    assert "numpy" in loaded and not heavy & loaded
