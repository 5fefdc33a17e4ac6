"""Reads the line information in PTX."""

from __future__ import annotations

import re

_LINE_INFO = re.compile(r"\s*\.(loc|file)\s|\s*\.section\s+\.debug_|\$L__(tmp|func_[a-z]+)\d+:")


def without_line_info(ptx: str) -> str:
    return "".join(line for line in ptx.splitlines(True) if not _LINE_INFO.match(line))
