"""Writes exported files: a zip of `manifest.json` and the IR, PTX and cubins that it names.

The manifest lists kernels. A kernel has a trace for each choice of dtypes, ranks, pieces,
constants and static values, and a trace has variants. Each variant says what it assumes and how it
is launched.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..codegen.facts import FactAnalysis
from ..codegen.toolchain import find_ptxas
from ..errors import TileError
from ..frontend.entry import CallForm
from ..frontend.parameters import Parameter, Role
from ..ir.preamble import Preamble
from ..runtime import settings
from ..runtime.compile import assumptions
from ..runtime.compile.compiled import Compiled
from ..runtime.compile.files import replace_file
from ..runtime.compile.interface import Interface
from ..runtime.compile.sums import CompiledSums
from ..runtime.programs import machine
from . import recalls
from .constants import encode, spelling

FORMAT, VERSION = "tiledsl export", 1
MANIFEST = "manifest.json"
HOST = ".host"
"""Ends the name of the member that has the host's routines. Any reader can do without it."""


def export(path: str | os.PathLike[str], variants: Compiled | Iterable[Compiled]) -> None:
    """Write variants from `kernel.compile` to one file, for `tile.load_exported`.

    They may be of several kernels and targets. No GPU is needed.
    """
    from concurrent.futures import ThreadPoolExecutor

    if not isinstance(path, str | os.PathLike):
        raise TileError(f"export takes a path and then the variants, not {path!r} first")
    listed: list[Any] = list(variants) if isinstance(variants, Iterable) else [variants]
    for each in listed:
        if type(each) not in (Compiled, CompiledSums) or not _is_from_python(each):
            raise TileError(f"export takes what a Python kernel's `compile` gives, not {each!r}")
    if not listed:
        raise TileError("there are no variants to export")
    listed += [coarse for each in dict.fromkeys(listed) if (coarse := _coarse(each))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(Compiled._finish, listed))
    archive = _Archive()
    for compiled in dict.fromkeys(listed):
        archive.add(compiled)
    try:
        replace_file(Path(path), archive.zipped(), keep=True)
    except OSError as error:
        raise TileError(f"cannot write {path}: {error.strerror}") from None


def _is_from_python(compiled: Compiled) -> bool:
    own = compiled._main if isinstance(compiled, CompiledSums) else compiled
    return type(own) is Compiled and compiled._interface is not None


def _coarse(compiled: Compiled) -> Compiled | None:
    """A second variant, so that a call need meet only the assumptions that the manual names."""
    if isinstance(compiled, CompiledSums):
        return None
    compilation = compiled._compilation.coarse()
    return (
        Compiled(compilation, compiled._interface)
        if compilation is not compiled._compilation
        else None
    )


def encode_call(call: CallForm) -> dict[str, Any]:
    """What picks a trace: each constant, and each array's dtype, rank and piece."""
    encoded = {}
    for parameter, form in zip(call.leaves, call.forms):
        if parameter.role is Role.CONST:
            try:
                encoded[parameter.name] = encode(form)
            except TypeError as error:
                raise TileError(f"constant `{parameter.name}`: {error}") from None
        elif parameter.dtype is None:
            encoded[parameter.name] = form and [form.dtype.name, form.rank, form.piece]
    return {"forms": encoded, "grid_rank": call.grid_rank}


class _Archive:
    def __init__(self) -> None:
        self.kernels: dict[str, dict[str, Any]] = {}
        self.members: dict[str, bytes] = {}

    def member(self, content: str | bytes, extension: str) -> str:
        data = content.encode() if isinstance(content, str) else content
        name = f"{hashlib.sha256(data).hexdigest()[:24]}.{extension}"
        self.members[name] = data
        return name

    def add(self, compiled: Compiled) -> None:
        variant = self.variant(compiled)
        if isinstance(compiled, CompiledSums):
            others = {
                name: {"ir": self.member(own[0].ir, "ir"), "variants": list(map(self.variant, own))}
                for name, own in compiled._others().items()
            }
            scheme, ir = (
                compiled._arrangement.scheme.to_json(),
                self.member(compiled._main.ir, "ir"),
            )
            variant["sums"] = {"scheme": scheme, "ir": ir, "others": others}
        self.trace(compiled)["variants"].append(variant)

    def variant(self, compiled: Compiled) -> dict[str, Any]:
        compilation = compiled._compilation
        edges, analysis, facts = compilation.edges, compilation.analysis, compilation.facts
        return {
            "made_for": compilation.made_for,
            "revision": recalls.REVISION,
            "target": compiled.target,
            "options": dataclasses.asdict(compilation.options),
            "ir": self.member(str(analysis.kernel), "ir"),
            "assumes": assumptions.state(FactAnalysis(compilation.kernel), edges, analysis, facts),
            "program": compiled._launch_info.to_json(),
            "ptx": self.member(compiled.ptx, "ptx"),
            "cubin": self.member(compiled.cubin, "cubin") if find_ptxas() else None,
        }

    def trace(self, compiled: Compiled) -> dict[str, Any]:
        name, interface = compiled.name, compiled._interface
        assert interface is not None
        parameters = _encode_parameters(interface)
        kernel = self.kernels.setdefault(name, {"parameters": parameters, "traces": []})
        if spelling(kernel["parameters"]) != spelling(parameters):
            raise TileError(f"two different kernels are called `{name}`; rename one")
        call = encode_call(interface.call)
        statics = Preamble(compiled._traced).statics
        ir = self.member(compiled.ir, "ir")
        traces: list[dict[str, Any]] = kernel["traces"]
        for trace in traces:
            if spelling(trace["call"]) == spelling(call) and trace.get("statics", []) == statics:
                if trace["ir"] != ir:
                    raise TileError(
                        f"two variants of `{name}` take the same arguments but differ in meaning:"
                        " kernels, or functions passed as constants, share a name, or a global"
                        " changed. Rename one, or export them to separate files"
                    )
                return trace
        trace = {
            "call": call,
            **({"statics": statics} if statics else {}),
            "source": compiled.source,
            "ir": ir,
            "pieces_read": {
                array: sorted(outs, key=str) for array, outs in interface.pieces_read.items()
            },
            "variants": [],
        }
        traces.append(trace)
        return trace

    def zipped(self) -> bytes:
        import zipfile  # Slow to import.

        manifest = {"format": FORMAT, "version": VERSION, "kernels": self.kernels}
        members = {MANIFEST: json.dumps(manifest, indent=1).encode()} | self.members
        if image := machine.image(may_compile=settings.is_on("TILEDSL_JIT")):
            members[machine.key() + HOST] = image
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():
                # A bare ZipInfo has no date, so the same variants give the same bytes.
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


def _encode_parameters(interface: Interface) -> list[dict[str, Any]]:
    encoded = []
    for parameter, declared in zip(interface.parameters, interface.signature.parameters.values()):
        fields = _encode_parameter(parameter) | {"kind": declared.kind.name.lower()}
        if declared.default is not declared.empty:
            with contextlib.suppress(TypeError):  # Then the caller has to pass it.
                fields["default"] = encode(declared.default)
        encoded.append(fields)
    return encoded


def _encode_parameter(parameter: Parameter) -> dict[str, Any]:
    nesting = {
        "is_list": parameter.is_list,
        "members": list(map(_encode_parameter, parameter.members)),
        "repeats": parameter.repeats,
        "fields": parameter.fields,
    }
    return {
        "name": parameter.name,
        "role": parameter.role.name.lower(),
        "dtype": parameter.dtype and parameter.dtype.name,
        "pointee": parameter.pointee and parameter.pointee.name,
        "optional": parameter.optional,
    } | {name: value for name, value in nesting.items() if value}
