"""Reads PTX: its line information, and its instructions."""

from __future__ import annotations

import re
from collections.abc import Iterator

_LINE_INFO = re.compile(r"\s*\.(loc|file)\s|\s*\.section\s+\.debug_|\$L__(tmp|func_[a-z]+)\d+:")
_LOC = re.compile(r"\s*\.loc\s+\d+\s+(\d+)")
_OPCODE = re.compile(r"(?:^|[;:{]\s)\s*(?:@!?\S+\s+)?([a-z][\w.:]*)(?=[\s;])")


def without_line_info(ptx: str) -> str:
    return "".join(line for line in ptx.splitlines(True) if not _LINE_INFO.match(line))


def located_lines(ptx: str) -> Iterator[tuple[str, int]]:
    """Each line but the line information, with the line that it came from, or 0."""
    origin = 0
    for line in ptx.splitlines():
        if located := _LOC.match(line):
            origin = int(located[1])
        elif not _LINE_INFO.match(line):
            yield line, origin if line[:1].isspace() and line.strip() != "ret;" else 0


def opcodes(line: str) -> list[str]:
    """With their suffixes. Inline assembly can have several on a line."""
    return _OPCODE.findall(line)


def access_bytes(opcode: str) -> int:
    """What one thread moves with a load, a store or an atomic."""
    vector = re.search(r"\.v(\d)\b", opcode)
    bits, pair = re.findall(r"\.(?:bf|[bsuf])(\d+)(x2)?\b", opcode)[-1]
    return int(bits) // 8 * (2 if pair else 1) * (int(vector[1]) if vector else 1)
