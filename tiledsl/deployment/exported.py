"""Loads exported files, as kernels that need neither their Python source nor the compiler."""

from __future__ import annotations

import inspect
import json
import os
import threading
import zlib
from collections.abc import Hashable
from typing import Any

from ..errors import LaunchError, TileError
from ..frontend.parameters import Parameter, Role
from ..ir.dtypes import DTYPES
from ..runtime.compile.interface import Interface
from ..runtime.compile.variants import Variants
from ..runtime.kernel import Kernel
from ..runtime.launch.definitions import Definition
from .constants import decode, spelling
from .export import FORMAT, MANIFEST, VERSION, encode_forms
from .stored import ExportedTrace, ExportedVariants, Members

_DAMAGE = zlib.error, EOFError, RuntimeError
_MALFORMED = LookupError, ValueError, TypeError, AttributeError


def load_exported(path: str | os.PathLike[str]) -> dict[str, Kernel]:
    """The kernels in a file that `tile.export` wrote, by name. Load only files that you trust."""
    import zipfile  # Slow to import.

    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        manifest = json.loads(members[MANIFEST])
        if manifest["format"] != FORMAT:
            raise ValueError("it is of another format")
        if manifest["version"] != VERSION:
            raise TileError(
                f"{path} is of export version {manifest['version']}, and this tiledsl reads"
                f" version {VERSION}; upgrade it"
            )
        return {name: _kernel(name, each, members) for name, each in manifest["kernels"].items()}
    except OSError as error:
        raise TileError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, *_DAMAGE, *_MALFORMED) as error:
        raise TileError(f"{path} is damaged, or is not from tile.export: {error}") from None


def _kernel(name: str, fields: dict[str, Any], members: Members) -> Kernel:
    variants = [variant for trace in fields["traces"] for variant in trace["variants"]]
    kernel = object.__new__(Kernel)
    is_precise = all(variant["options"]["precise"] for variant in variants)
    kernel._define(_Exported(name, fields, members), {"precise": is_precise})
    return kernel


class _Exported(Definition):
    def __init__(self, name: str, fields: dict[str, Any], members: Members) -> None:
        declared = [
            inspect.Parameter(
                each["name"],
                getattr(inspect.Parameter, each["kind"].upper()),
                default=decode(each["default"]) if "default" in each else inspect.Parameter.empty,
            )
            for each in fields["parameters"]
        ]
        super().__init__(name, inspect.Signature(declared))
        self._parameters = [
            Parameter(
                each["name"],
                Role[each["role"].upper()],
                each["dtype"] and DTYPES[each["dtype"]],
                each["pointee"] and DTYPES[each["pointee"]],
                each["optional"],
            )
            for each in fields["parameters"]
        ]
        self._traces = {
            spelling(each["call"]): ExportedTrace(each, members) for each in fields["traces"]
        }
        self._opened: dict[ExportedTrace, Variants] = {}
        self._lock = threading.Lock()

    @property
    def parameters(self) -> list[Parameter]:
        return self._parameters

    def variants(self, key: Hashable, forms: list[Any], grid_rank: int) -> Variants:
        for parameter, form in zip(self.parameters, forms):
            if _has_function(form):  # Its name says nothing of whether its code is the same.
                raise LaunchError(f"argument `{parameter.name}`: pass a function's name, as text")
        call = {"forms": encode_forms(self.parameters, forms), "grid_rank": grid_rank}
        if (trace := self._traces.get(spelling(call))) is None:
            known = "".join(f"\n  {self._show(json.loads(each))}" for each in self._traces)
            raise LaunchError(f"{self._show(call)} was not exported. The file has:{known}")
        with self._lock:
            if trace not in self._opened:
                interface = Interface(
                    self.signature, self.parameters, forms, grid_rank, trace.pieces_read
                )
                self._opened[trace] = ExportedVariants(trace, interface)
            return self._opened[trace]

    def _show(self, call: dict[str, Any]) -> str:
        shown = []
        for parameter in (each for each in self.parameters if each.name in call["forms"]):
            form = call["forms"][parameter.name]
            if parameter.role is Role.CONST or form is None:
                shown.append(f"{parameter.name}={decode(form)!r}")
            else:
                dtype, rank, piece = form
                pieces = "" if piece is None else f" in pieces of {tuple(piece)}"
                shown.append(f"{parameter.name}={dtype}[{', '.join(':' * rank)}]{pieces}")
        grid = f"[{', '.join(':' * call['grid_rank'])}]" if call["grid_rank"] else ""
        return f"{self.name}{grid}({', '.join(shown)})"


def _has_function(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_function, value))
    return callable(value) and hasattr(value, "__name__")
