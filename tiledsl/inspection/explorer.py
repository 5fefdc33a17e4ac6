"""Makes the explorer: one HTML file with every stage side by side, which fetches nothing."""

from __future__ import annotations

import html
import json
import linecache
import re
import string
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from ..codegen.advice import Remark
from ..codegen.driver import Compilation
from ..errors import Location
from ..ir.core import Op
from ..ir.types import TileType
from .code import Code
from .listings import Excerpt, Listing, excerpts, frames, ir_listing, short
from .notes import notes
from .remarks import remarks
from .resources import resources
from .weights import Weight, arrays_at, instruction_weight, op_weight, precedence

_TAB = 4
_SCRIPTS = ("common", "pane", "arrangement", "notes", "picture", "tiles", "choice")


def explorer_page(compiled: Compilation) -> str:
    def asset(name: str) -> str:
        return (Path(__file__).with_name("page") / name).read_text(encoding="utf-8")

    # The script puts this in the page as text. With no `<` in it, it cannot end its own element.
    data = json.dumps(_Model(compiled).data, separators=(",", ":")).replace("<", "\\u003c")
    title = html.escape(f"{compiled.name} for {compiled.target.name}")
    script = "\n".join(asset(f"{name}.js") for name in _SCRIPTS)
    template = string.Template(asset("page.html"))
    return template.substitute(title=title, style=asset("page.css"), script=script, data=data)


def notebook_html(compiled: Compilation) -> str:
    """In a frame, so that neither the page nor the notebook can disturb the other."""
    style, page = "width: 100%; height: 760px; border: 0", html.escape(explorer_page(compiled))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _highlighted(text: str, language: str) -> list[list[str]]:
    """For each line, the class and the text of each token in turn."""
    from pygments.token import STANDARD_TYPES

    from .lexers import lexer

    lines: list[list[str]] = [[]]
    for kind, piece in lexer(language).get_tokens(text.expandtabs(_TAB)):
        name = STANDARD_TYPES.get(kind, "")
        for number, part in enumerate(piece.split("\n")):
            lines += [[]] if number else []
            if lines[-1] and lines[-1][-2] == name:
                lines[-1][-1] += part
            elif part:
                lines[-1] += [name, part]
    return lines[:-1]


class _Model:
    """What the script shows. A *site* is a span of source, reached through one chain of calls."""

    def __init__(self, compiled: Compilation) -> None:
        generic, scheduled = ir_listing(compiled.kernel), ir_listing(compiled.scheduled)
        code = Code(compiled)
        self.notes, missed = notes(code), remarks(compiled, code)
        ptx = [(re.sub(r" ?\t", " ", re.sub(r"^\t", "  ", line)), op) for line, op in code.ptx]
        locations = [op.location for _, op in generic + scheduled if op]
        locations += [remark.location for remark in missed]
        self.sites = {site: n for n, site in enumerate(dict.fromkeys(filter(None, locations)))}
        self.excerpts = excerpts(compiled, self.sites)
        self.scheduled_rows = {op: row for row, (_, op) in enumerate(scheduled) if op}
        self.data = {
            "resources": resources(compiled),
            "threads": compiled.launch_info.threads,
            "source": [row for excerpt in self.excerpts for row in self.source_rows(excerpt)],
            "ir": self.rows(generic, "ir"),
            "scheduled": self.rows(scheduled, "ir"),
            "ptx": self.rows(ptx, "ptx"),
            "sites": [list(map(self.span, frames(site))) for site in self.sites],
            "notes": {self.scheduled_rows[op]: text for op, text in self.notes.items()},
            "tiles": {row: tile for op, row in self.scheduled_rows.items() if (tile := _tile(op))},
            "remarks": [self.remark(remark, generic) for remark in missed],
        }

    def remark(self, remark: Remark, generic: Listing) -> dict[str, Any]:
        texts = {"missed": remark.missed, "reason": remark.reason, "remedy": remark.remedy}
        if (location := remark.location) is None:
            return texts
        arrays = " and ".join(arrays_at(location, (op for _, op in generic if op)))
        return texts | {"site": self.sites[location], "place": short(location), "arrays": arrays}

    def source_rows(self, excerpt: Excerpt) -> Iterator[dict[str, Any]]:
        language = "python" if any(site.function for site in self.sites) else "ir"
        for offset, tokens in enumerate(_highlighted("\n".join(excerpt.lines) + "\n", language)):
            heading = {} if offset else {"heading": PurePath(excerpt.file).name}
            yield {"number": excerpt.first + offset, "tokens": tokens} | heading

    def rows(self, listing: Listing, language: str) -> list[dict[str, Any]]:
        lines = _highlighted("".join(f"{line}\n" for line, _ in listing), language)
        rows: list[dict[str, Any]] = [{"tokens": tokens} for tokens in lines]
        keys = {}
        for number, (row, (line, op)) in enumerate(zip(rows, listing)):
            if op is None:
                continue
            if op.location is not None:
                row["site"] = self.sites[op.location]
            if op in self.scheduled_rows:
                row["op"] = self.scheduled_rows[op]
            own = instruction_weight(line, op) if language == "ptx" else op_weight(op)
            if own >= Weight.ACCESS:
                row["works"] = True
            keys[number] = (precedence(op), own)
        ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
        for number, key in keys.items():
            rows[number]["rank"] = ranks[key]
        return rows

    def span(self, frame: Location) -> tuple[int, int, int]:
        """The row of the source pane, and the first column and the one after the last."""
        index = next(n for n, excerpt in enumerate(self.excerpts) if excerpt.holds(frame))
        excerpt, above = self.excerpts[index], sum(len(e.lines) for e in self.excerpts[:index])
        shown = excerpt.lines[frame.line - excerpt.first].rstrip().encode()
        # Columns count the bytes of the line as it is in its file, with all of its indentation.
        indent = len(linecache.getline(frame.file, frame.line).rstrip().encode()) - len(shown)
        start, end = (
            len(shown[: max(column - max(indent, 0), 0)].decode(errors="ignore").expandtabs(_TAB))
            for column in (frame.column, frame.end_column)
        )
        return above + frame.line - excerpt.first, start, end


def _tile(op: Op) -> dict[str, Any] | None:
    """The layout of the tile that an op makes, or else of one that it takes."""
    for value in (*op.results, *op.operands):
        if isinstance(value.type, TileType) and (layout := value.type.layout):
            maker = value.op or op
            return {
                "name": value.name,
                "maker": maker.kind,
                "place": maker.location and short(maker.location),
                "dtype": value.dtype.name,
                "shape": value.shape,
                "threads": layout.threads,
                "registers": layout.registers,
            }
    return None
