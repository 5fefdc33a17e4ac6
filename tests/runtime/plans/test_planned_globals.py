"""A plan's own test of the kernel's globals notices what the ordinary way would."""

import collections

from support.host import counting_long_launches

import tiledsl as tile
from tiledsl.device import empty

QUEUE = collections.deque()


def scaled(n, *, gain=1):
    return n * gain


@tile.entry
def compute(out: tile.Out):
    out.store(scaled(abs(-1) + len(QUEUE)))


def test_a_change_takes_one_launch_the_long_way(any_gpu, monkeypatch):
    out = empty(1).partition((1,))
    changes = [
        (lambda: None, 1),
        (lambda: monkeypatch.setitem(scaled.__kwdefaults__, "gain", 3), 3),
        (lambda: monkeypatch.setitem(globals(), "QUEUE", collections.deque("a")), 6),
        (lambda: QUEUE.append("b"), 9),
        (lambda: monkeypatch.setitem(globals(), "abs", lambda n: n), 3),
        (lambda: monkeypatch.setattr(scaled, "__code__", (lambda n, *, gain: -n).__code__), -1),
    ]
    for change, expected in changes:
        change()
        assert [compute(out).numpy() for _ in range(2)] == [expected] * 2
        with counting_long_launches() as long:
            assert compute(out).numpy() == expected
        assert not long.call_count
