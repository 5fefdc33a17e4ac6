"""Imports run one way, and `import tiledsl` loads nothing that it can do without."""

import ast
import functools
import importlib.util
import itertools
import re

import pytest
from support import ROOT, run_python

BELOW = {
    "errors": set(),
    "ir": {"errors"},
    "frontend": {"errors", "ir"},
    "array_api": {"errors", "ir", "frontend"},
    "autodiff": {"errors", "ir"},
    "codegen": {"errors", "ir"},
    "inspection": {"errors", "ir", "codegen"},
    "runtime.simulator": {"errors"},
}
TOP = ["cli", "testing", "kernels"]
PRIVATE = "kernels._private"


def module_of(path):
    """`kernels/` is installed inside the package. A package's own file is its `__init__`."""
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("tiledsl.")


FILES = {
    module_of(path): path for top in ("tiledsl", "kernels") for path in (ROOT / top).rglob("*.py")
}
del FILES["kernels"]  # It stands for the folder in a checkout.


def imports(path):
    """The modules of tiledsl that a file imports: at the top, in a function, or only for types."""
    package = ".".join(["tiledsl", *module_of(path).split(".")[:-1]])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for top, *parts in (name.split(".") for name in names):
            if top == "tiledsl":
                homes = [*parts, "__init__"], parts, [*parts[:-1], "__init__"], parts[:-1]
                yield next(home for home in map(".".join, homes) if home in FILES)


@functools.cache
def edges():
    return sorted(
        {
            (module, name)
            for module, path in FILES.items()
            for name in imports(path)
            if name != module
        }
    )


def is_in(name, parts):
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def cycles(edges):
    """Among the files and folders that share a parent: each import in a cycle through a folder."""
    reasons, folders = {}, set()
    for edge in edges:
        user, used = (module.split(".") for module in edge)
        depth = next(n for n in itertools.count(1) if user[:n] != used[:n])
        pair = ".".join(user[:depth]), ".".join(used[:depth])
        folders |= {sibling for sibling, module in zip(pair, edge) if sibling != module}
        reasons[pair] = " imports ".join(edge)

    @functools.cache
    def reach(start):
        found = set()
        while more := {b for a, b in reasons if a == start or a in found} - found:
            found |= more
        return found

    return [
        reason
        for (user, used), reason in reasons.items()
        if any(user in reach(folder) and folder in reach(used) for folder in folders)
    ]


def test_no_folder_is_in_an_import_cycle():
    assert cycles(edges()) == []


def test_a_cycle_is_found_at_any_depth_and_through_a_loose_file():
    one_way = [("a.b.x", "a.c.x"), ("a.c.y", "a.loose"), ("a.b.x", "a.b.y"), ("a.b.y", "a.b.x")]
    assert cycles(one_way) == []
    assert cycles([*one_way, ("a.loose", "a.b.z")]) == [
        "a.b.x imports a.c.x",
        "a.c.y imports a.loose",
        "a.loose imports a.b.z",
    ]


def test_the_runtime_has_few_files_at_its_top():
    assert len(list((ROOT / "tiledsl" / "runtime").glob("*.py"))) <= 8


@pytest.mark.parametrize("part", BELOW)
def test_a_part_imports_only_what_is_below_it(part):
    used = {name for module, name in edges() if is_in(module, [part])}
    assert {name for name in used if not is_in(name, {part, *BELOW[part]})} == set()
    assert used or part == "errors"


def test_nothing_imports_the_command_the_test_helpers_or_the_library():
    users = {module for module, name in edges() if is_in(name, TOP)}
    assert {module for module in users if not is_in(module, TOP)} == {"__main__"}


def test_the_library_uses_only_the_public_language():
    """But for one module, which gives host functions their plans, and what the GPU has."""
    used = {name for module, name in edges() if is_in(module, ["kernels"]) and module != PRIVATE}
    assert {name for name in used if not is_in(name, ["kernels"])} == {"__init__"}


def test_importing_is_light():
    script = "import sys, tiledsl.testing, tiledsl.kernels, tiledsl.cli; print(*sys.modules)"
    loaded = {name.split(".")[0] for name in run_python("-c", script).stdout.split()}
    heavy = {"pytest", "syrupy", "torch", "transformers", "llvmlite", "lark", "pygments"}
    assert "numpy" in loaded and not heavy & loaded


def test_only_the_patch_needs_transformers():
    script = """if True:
        import sys
        sys.modules["transformers"] = None
        import tiledsl.kernels
        try:
            import tiledsl.kernels.transformers
        except ModuleNotFoundError as error:
            print(error)"""
    assert "pip install transformers" in run_python("-c", script).stdout
    users = {module for module, name in edges() if is_in(name, ["kernels.transformers"])}
    assert all(is_in(module, ["kernels.transformers"]) for module in users)


def test_ml_dtypes_is_imported_only_for_its_own_dtypes():
    script = """if True:
        import sys, numpy as np, tiledsl as tile, tiledsl.kernels as library
        x = tile.spec((8, 64), np.float16)
        library.normalization.softmax.compile(x.partition((1, 64)), x).ptx
        print("ml_dtypes" in sys.modules, tile.device.ones(1, "bfloat16").numpy().dtype)"""
    assert run_python("-c", script).stdout.split() == ["False", "bfloat16"]


def test_tests_are_in_folders_and_import_no_other_test():
    assert [path.name for path in (ROOT / "tests").glob("*.py")] == ["conftest.py"]
    tests = list((ROOT / "tests").rglob("test_*.py"))
    assert len({path.name for path in tests}) == len(tests), "pytest imports each by its name alone"
    importing = re.compile(r"^\s*(from|import) [\w. ]*\b(test_\w+|conftest)\b", re.MULTILINE)
    files = (ROOT / "tests").rglob("*.py")
    assert [path for path in files if importing.search(path.read_text(encoding="utf-8"))] == []
