"""The place of an op among those of its kind, found once for the whole kernel."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from ...ir.core import Op
from .state import Emitter

_KNOWN: WeakKeyDictionary[Emitter, dict[Op, int]] = WeakKeyDictionary()


def ordinal(emitter: Emitter, op: Op) -> int:
    if emitter not in _KNOWN:
        counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        _KNOWN[emitter] = {each: next(counters[each.kind]) for each in emitter.kernel.body.walk()}
    return _KNOWN[emitter][op]
