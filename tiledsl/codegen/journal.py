"""What the scheduler tells a user who asks: its passes, and the fast paths that it passed up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Location
from ..ir.core import Kernel


class Remark(NamedTuple):
    location: Location | None
    missed: str
    """The fast path that was not taken."""
    reason: str
    remedy: str


@dataclass
class Journal:
    remarks: list[Remark] = field(default_factory=list)
    after_pass: Callable[[str, Kernel], None] | None = None
    """Is given each pass's name and result, which a later pass may change in place."""


_open: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextlib.contextmanager
def recording(journal: Journal) -> Iterator[Journal]:
    token = _open.set(journal)
    try:
        yield journal
    finally:
        _open.reset(token)


def remark(location: Location | None, missed: str, reason: str, remedy: str) -> None:
    entry = Remark(location, missed, reason, remedy)
    if (journal := _open.get()) and entry not in journal.remarks:
        journal.remarks.append(entry)


def after(name: str, kernel: Kernel) -> Kernel:
    if (journal := _open.get()) and journal.after_pass:
        journal.after_pass(name, kernel)
    return kernel
