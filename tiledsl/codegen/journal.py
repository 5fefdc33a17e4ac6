"""What the scheduler tells a user who asks: its passes, and reasons that leave no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..errors import Location
from ..ir.core import Kernel
from .advice import Miss, Remark, Remedy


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


def remark(location: Location | None, missed: Miss, reason: str, *remedies: Remedy) -> None:
    """Only for a reason that the scheduled IR will not show. `inspection` finds the others."""
    entry = Remark(location, missed, reason, remedies)
    if (journal := _open.get()) and entry not in journal.remarks:
        journal.remarks.append(entry)


def after(name: str, kernel: Kernel) -> Kernel:
    if (journal := _open.get()) and journal.after_pass:
        journal.after_pass(name, kernel)
    return kernel
