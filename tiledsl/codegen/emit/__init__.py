"""Emission: scheduled IR to the text of an LLVM module."""

from __future__ import annotations

from ...ir.core import Kernel, Value
from ...ir.types import ArrayType
from .. import program
from ..targets import WARPGROUP, Options, Target
from ..toolchain import TRIPLE

# Importing these registers their lowerings.
from . import control, global_memory, hopper, indexed, mailbox, reductions, scans  # noqa: F401
from .state import Array, Emitter
from .transfers import from_words
from .writer import Register

_TENSOR_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'


def emit_llvm(kernel: Kernel, target: Target, options: Options) -> str:
    emitter = Emitter(kernel, target, options)
    writer, name = emitter.writer, program.entry_name(kernel)
    parameters = [f"{_TENSOR_MAP} %map.{n}" for n in range(len(emitter.tensor_maps))]
    for number, parameter in enumerate(kernel.body.arguments):
        parameters += map(str, _receive(emitter, parameter, f"%p{number}"))
    if kernel.find("print"):
        parameters.append("i64 %log")
    emitter.emit(kernel.body)

    attributes = f'"nvvm.reqntid"="{program.block_threads(kernel)}"'
    if "cluster" in kernel.attributes:
        attributes += f' "nvvm.cluster_dim"="{kernel.attributes["cluster"]},1,1"'
    if emitter.has_producer and emitter.threads > WARPGROUP:
        attributes += ' "nvvm.minctasm"="1"'  # setmaxnreg needs a known count at entry.
    lines = [
        f'target triple = "{TRIPLE}"',
        "@__shared = external addrspace(3) global [0 x i8], align 1024",
        *writer.declarations.values(),
        f"define ptx_kernel void @{name}({', '.join(parameters)}) {attributes}"
        f"{' !dbg !2' if writer.locations else ''} {{",
        *writer.variables,
        *writer.lines,
        "  ret void",
        "}",
        *_line_table(name, writer.locations or {}),
    ]
    return "\n".join(lines) + "\n"


def _receive(emitter: Emitter, parameter: Value, name: str) -> list[Register]:
    """An array is passed as its address, extents and strides. A scalar is passed as its bits."""
    if isinstance(parameter.type, ArrayType):
        rank = parameter.rank
        words = [Register("i64", f"{name}.{field}") for field in range(1 + 2 * rank)]
        address, *sizes = map(emitter.index, words)
        emitter.values[parameter] = Array(address, sizes[:rank], sizes[rank:])
        return words
    word = Register(f"i{8 * max(parameter.dtype.itemsize, 2)}", name)
    emitter.values[parameter] = from_words(emitter.writer, [word], parameter.dtype, 1)
    return [word]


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
