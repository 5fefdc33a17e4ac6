"""Emission: scheduled IR to the text of an LLVM module."""

from __future__ import annotations

from ...ir.core import Kernel
from .. import program
from ..targets import KIB, WARPGROUP, Options, Target
from ..toolchain import TRIPLE

# Importing these registers their lowerings.
from . import (  # noqa: F401
    arrays,
    atomics,
    cluster_reduction,
    control,
    copies,
    global_memory,
    indexed,
    lists,
    reductions,
    scans,
    tensor_memory,
    warp_specialisation,
)
from .state import Emitter, GlobalView
from .transfers import from_words
from .writer import Register

_TENSOR_MAP = f'ptr byval([{program.TENSOR_MAP_BYTES} x i8]) align 64 "nvvm.grid_constant"'


def emit_llvm(kernel: Kernel, target: Target, options: Options) -> str:
    emitter = Emitter(kernel, target, options)
    writer, name = emitter.writer, program.entry_name(kernel)
    parameters = _receive(emitter)
    emitter.emit(kernel.body)

    attributes = f'"nvvm.reqntid"="{program.block_threads(kernel)}"'
    if "cluster" in kernel.attributes:
        attributes += f' "nvvm.cluster_dim"="{kernel.attributes["cluster"]},1,1"'
    if blocks := _least_blocks(emitter, kernel, target):
        attributes += f' "nvvm.minctasm"="{blocks}"'
    lines = [
        f'target triple = "{TRIPLE}"',
        "@__shared = external addrspace(3) global [0 x i8], align 1024",
        *writer.declarations.values(),
        f"define ptx_kernel void @{name}({', '.join(map(str, parameters))}) {attributes}"
        f"{' !dbg !2' if writer.locations else ''} {{",
        *writer.variables,
        *writer.lines,
        "  ret void",
        "}",
        *_line_table(name, writer.locations or {}),
    ]
    return "\n".join(lines) + "\n"


def _least_blocks(emitter: Emitter, kernel: Kernel, target: Target) -> int:
    """How many ptxas is to leave registers for on a multiprocessor, or 0 if it may choose."""
    threads = program.block_threads(kernel)
    blocks = target.shared_bytes // (kernel.attributes["shared_bytes"] + KIB)
    # setmaxnreg needs a known count at entry. And where shared memory lets in few threads, ptxas
    # would save registers for nothing.
    if (emitter.has_producer and emitter.threads > WARPGROUP) or blocks * threads <= 3 * WARPGROUP:
        return 1
    return int(kernel.attributes.get("blocks_at_once", 0))


def _receive(emitter: Emitter) -> list[Register]:
    """Declares a parameter for each slot, and makes the IR's parameters out of them."""
    arguments = emitter.kernel.body.arguments
    declared: list[Register] = []
    views: dict[int, GlobalView] = {}
    for kind, number, axis in program.slots(emitter.kernel):
        if kind == "map":
            word = Register(_TENSOR_MAP, f"%map.{number}")
        elif kind in ("log", "overlap"):
            word = Register("i64", f"%{kind}")
        elif kind in ("scalar", "workers"):
            scalar = arguments[number if kind == "scalar" else -1]
            word = Register(f"i{8 * max(scalar.dtype.itemsize, 2)}", f"%p{arguments.index(scalar)}")
            emitter.values[scalar] = from_words(emitter.writer, [word], scalar.dtype, 1)
        elif kind == "address":
            word = Register("i64", f"%p{number}")
            emitter.values[arguments[number]] = views[number] = GlobalView(
                emitter.index(word), [], []
            )
        else:
            word, array = Register("i64", f"%p{number}.{kind}{axis}"), views[number]
            (array.extents if kind == "extent" else array.strides).append(emitter.index(word))
        declared.append(word)
    return declared


def _line_table(name: str, locations: dict[tuple[str, int, int], int]) -> list[str]:
    if not locations:
        return []

    def file(path: str) -> str:
        # ptxas rejects the escapes that LLVM would write for other characters.
        plain = "".join(c if " " <= c <= "~" and c != '"' else "?" for c in path.replace("\\", "/"))
        return f'!DIFile(filename: "{plain}", directory: "")'

    lines = [
        "!llvm.dbg.cu = !{!0}",
        "!llvm.module.flags = !{!3}",
        "!0 = distinct !DICompileUnit(language: DW_LANG_C, file: !1,"
        " emissionKind: DebugDirectivesOnly)",
        f"!1 = {file(next(iter(locations))[0])}",
        f'!2 = distinct !DISubprogram(name: "{name}", file: !1, type: !4,'
        " spFlags: DISPFlagDefinition, unit: !0)",
        '!3 = !{i32 2, !"Debug Info Version", i32 3}',
        "!4 = !DISubroutineType(types: !{})",
    ]
    for (path, line, column), number in locations.items():
        lines += [
            f"!{number} = !DILocation(line: {line}, column: {column}, scope: !{number + 1})",
            f"!{number + 1} = !DILexicalBlockFile(scope: !2, file: !{number + 2},"
            " discriminator: 0)",
            f"!{number + 2} = {file(path)}",
        ]
    return lines
