"""Loads exported files, as kernels that need neither their Python source nor the compiler."""

from __future__ import annotations

import inspect
import json
import os
import threading
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

from ..errors import LaunchError, TileError
from ..frontend.entry import CallForm
from ..frontend.parameters import Parameter, Role
from ..ir.dtypes import DTYPES
from ..runtime.compile.interface import Interface
from ..runtime.compile.variants import Variants
from ..runtime.kernel import Kernel
from ..runtime.launch.definitions import Definition
from ..runtime.programs import machine
from .constants import decode, is_function, spelling
from .export import FORMAT, HOST, MANIFEST, VERSION, encode_call
from .stored import ExportedTrace, Members
from .stored_sums import SummingTrace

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
        if image := members.get(machine.key() + HOST):
            machine.images.setdefault(machine.key(), image)
        return {name: _kernel(name, each, members) for name, each in manifest["kernels"].items()}
    except OSError as error:
        raise TileError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, *_DAMAGE, *_MALFORMED) as error:
        raise TileError(f"{path} is damaged, or is not from tile.export: {error}") from None


def _kernel(name: str, fields: dict[str, Any], members: Members) -> Kernel:
    variants = [variant for trace in fields["traces"] for variant in trace["variants"]]
    kernel = object.__new__(Kernel)
    options = {
        option: all(variant["options"].get(option, True) for variant in variants)
        for option in ("precise", "ordered")
    }
    kernel._define(_Exported(name, fields, members), options)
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
        self._parameters = list(map(_decode_parameter, fields["parameters"]))
        self._traces: dict[str, list[ExportedTrace]] = {}
        for each in fields["traces"]:
            kind = SummingTrace if "sums" in each["variants"][0] else ExportedTrace
            self._traces.setdefault(spelling(each["call"]), []).append(kind(each, members))
        self._opened: dict[ExportedTrace, Variants] = {}
        self._lock = threading.Lock()

    @property
    def parameters(self) -> list[Parameter]:
        return self._parameters

    def variants(self, key: Hashable, form: CallForm, arguments: Sequence[Any]) -> Variants:
        for leaf, value in zip(form.leaves, form.forms):
            if _has_function(value):  # Its name says nothing of whether its code is the same.
                raise LaunchError(f"argument `{leaf.name}`: pass a function's name, as text")
        call = encode_call(form)
        if (traces := self._traces.get(spelling(call))) is None:
            known = "".join(f"\n  {self._show(json.loads(each))}" for each in self._traces)
            raise LaunchError(f"{self._show(call)} was not exported. The file has:{known}")
        with self._lock:
            for trace in traces:
                if trace not in self._opened:
                    interface = Interface(self.signature, self.parameters, form, trace.pieces_read)
                    self._opened[trace] = trace.open(interface)
                if self._opened[trace].preamble.fits(arguments):
                    return self._opened[trace]
        known = "; ".join(", ".join(map(str, trace.statics)) for trace in traces)
        raise LaunchError(
            f"{self._show(call)} was exported only for other values of tile.static: {known}"
        )

    def _show(self, call: dict[str, Any]) -> str:
        shown = []
        for parameter in self.parameters:
            for name, form in call["forms"].items():
                if name.partition(".")[0] == parameter.name:
                    shown.append(f"{name}={_show_form(form, _is_constant(parameter, name))}")
        grid = f"[{', '.join(':' * call['grid_rank'])}]" if call["grid_rank"] else ""
        return f"{self.name}{grid}({', '.join(shown)})"


def _decode_parameter(fields: dict[str, Any]) -> Parameter:
    return Parameter(
        fields["name"],
        Role[fields["role"].upper()],
        fields["dtype"] and DTYPES[fields["dtype"]],
        fields["pointee"] and DTYPES[fields["pointee"]],
        fields["optional"],
        is_list=fields.get("is_list", False),
        members=tuple(map(_decode_parameter, fields.get("members", ()))),
        repeats=fields.get("repeats", False),
        fields=tuple(fields.get("fields", ())),
    )


def _is_constant(parameter: Parameter, leaf: str) -> bool:
    """Of a leaf that comes from `parameter`. A tuple's own name stands for its length."""
    for step in leaf.split(".")[1:]:
        if parameter.role is not Role.TUPLE:
            return False
        parameter = parameter.member(
            parameter.fields.index(step) if parameter.fields else int(step)
        )
    return parameter.role in (Role.CONST, Role.TUPLE)


def _show_form(form: Any, is_constant: bool) -> str:
    if is_constant or form is None:
        return repr(decode(form))
    dtype, rank, piece = form
    pieces = "" if piece is None else f" in pieces of {tuple(piece)}"
    return f"{dtype}[{', '.join(':' * rank)}]{pieces}"


def _has_function(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_function, value))
    return is_function(value)
