"""Finds a kernel in a Python file or a module."""

from __future__ import annotations

import contextlib
import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from ..deployment.tuning import TunedKernel
from ..errors import CompileError, Location, TileError
from ..runtime.kernel import Kernel
from .terminal import UsageError


def find_kernel(place: str, name: str | None) -> Kernel:
    """With no `name`, there must be only one."""
    # A tuned kernel's pieces and constants are given like any other's.
    names = {
        key: value._kernel if isinstance(value, TunedKernel) else value
        for key, value in _names_in(place).items()
    }
    kernels = {key: value for key, value in names.items() if isinstance(value, Kernel)}
    if name is None and len(kernels) == 1:
        (name,) = kernels
    if name in kernels:
        return kernels[name]
    if not kernels and name in names:
        raise UsageError(f"`{name}` is not marked @tile.entry; name a kernel that it launches")
    if not kernels:
        raise UsageError(f"{place} has no function marked @tile.entry")
    problem = f"has no kernel `{name}`" if name else "has several kernels"
    raise UsageError(f"{place} {problem}; write {place}:NAME, with one of {', '.join(kernels)}")


def _names_in(place: str) -> dict[str, Any]:
    path, root, module = Path(place), Path.cwd(), place
    is_file = path.suffix.lower() == ".py"
    if is_file:
        if not path.is_file():
            raise UsageError(f"there is no file {place}")
        # A file in a package is imported as its module, so that relative imports work.
        path = path.resolve()
        root = next((up for up in path.parents if not (up / "__init__.py").exists()), path.parent)
        module = ".".join(path.relative_to(root).with_suffix("").parts)
    elif not all(part.isidentifier() for part in place.split(".")):
        raise UsageError(f"{place} is neither a .py file nor the name of a module")
    sys.path.insert(0, str(root))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What it prints is not the output wanted.
            if is_file and root == path.parent:
                return runpy.run_path(str(path), run_name="__tiledsl__")
            return vars(importlib.import_module(module))
    except TileError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no file or module {place}") from None
        raise _located(error, path) from None


def _located(error: BaseException, path: Path) -> CompileError:
    """At the user's own line, and with none of the frames that led there."""
    if isinstance(error, SyntaxError):
        column = max((error.offset or 1) - 1, 0)
        where = Location(error.filename or str(path), error.lineno or 1, column)
        return CompileError(f"{type(error).__name__}: {error.msg}", where)
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if frame.filename == str(path)] or frames)[-1]
    where = Location(last.filename, last.lineno or 1, last.colno or 0, last.end_colno or 0)
    return CompileError(f"importing it raised {type(error).__name__}: {error}", where)
