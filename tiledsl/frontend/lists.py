"""Lists inside a kernel."""

from __future__ import annotations

from typing import Any


class FrozenList(tuple[Any, ...]):
    """A list. It serves as a tuple, except where Python or NumPy tells the two apart."""

    def __repr__(self) -> str:
        return repr(list(self))
