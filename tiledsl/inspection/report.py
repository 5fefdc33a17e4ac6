"""`Compiled.explain()`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from ..codegen.advice import Miss, Remark
from ..codegen.driver import Compilation
from .code import Code
from .listings import excerpts, frames, short
from .notes import notes
from .remarks import ranked, remarks
from .resources import resources


class _Report(str):
    """Shows as itself at a prompt, and not as one quoted line."""

    def __repr__(self) -> str:
        return self.rstrip()


def explain(
    compiled: Compilation, rows: Mapping[str, str] = {}, more: Sequence[Remark] = ()
) -> str:
    """`rows` and `more` are about what a launch does besides running this code."""
    code = Code(compiled)
    # A sum that leaves registers is loaded in every trip. Its own remark has the cure for that.
    covered = {(each.location, Miss.AHEAD) for each in more}
    own = [each for each in remarks(compiled, code) if (each.location, each.missed) not in covered]
    found = ranked([*own, *more])
    missed = dict.fromkeys(map(_remark, found))  # Two may read the same.
    sections = {
        f"{compiled.name} for {compiled.target.name}": [
            f"{name:<14} {text}" for name, text in {**resources(compiled), **rows}.items()
        ],
        "Line by line": _by_line(compiled, code),
        "Fast paths not taken": [line for lines in missed for line in lines],
    }
    paragraphs = (
        "".join([f"{title}\n", *(f"  {line}\n" for line in lines or ["none"])])
        for title, lines in sections.items()
    )
    return _Report("\n".join(paragraphs))


def _by_line(compiled: Compilation, code: Code) -> list[str]:
    """What happens in an inlined function is listed under the kernel's line that calls it."""
    found = notes(code)
    texts = excerpts(compiled, (op.location for op in found))
    grouped: dict[str, list[str]] = {}
    chains = sorted(
        ((chain, note) for op, note in found.items() if (chain := frames(op.location))),
        key=lambda pair: (pair[0][0].file, pair[0][0].line),
    )
    for (outer, *inner), note in chains:
        excerpt = next(excerpt for excerpt in texts if excerpt.holds(outer))
        heading = f"{short(outer)}  {excerpt.lines[outer.line - excerpt.first].strip()}"
        where = f"  ({short(inner[-1])})" if inner else ""
        grouped.setdefault(heading, []).append(f"    {note}{where}")
    return [line for heading, own in grouped.items() for line in (heading, *dict.fromkeys(own))]


def _remark(remark: Remark) -> tuple[str, ...]:
    chain = frames(remark.location)
    place = " -> ".join(dict.fromkeys(map(short, chain[:1] + chain[-1:]))) or "the whole kernel"
    lines = [f"{place}  {remark.missed}"]
    for label, text in (("why", remark.reason), ("try", remark.remedy)):
        # An empty text gives no line.
        lines += textwrap.wrap(text, 98, initial_indent=f"    {label}: ", subsequent_indent=" " * 9)
    return tuple(lines)
