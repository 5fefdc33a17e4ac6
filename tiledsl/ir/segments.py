"""Builds the reading of a ragged partition's offsets, for the frontend and the passes alike."""

from __future__ import annotations

from typing import Any

from .builder import Builder
from .core import Value
from .dtypes import i32, i64
from .types import TileType


def clipped(build: Builder, value: Value, greatest: Value) -> Value:
    return build.elementwise("minimum", build.elementwise("maximum", value, 0), greatest)


class Segments:
    """Whatever the offsets are, each segment lies inside the array's `rows`."""

    def __init__(self, build: Builder, offsets: Value, rows: Value, **load_facts: Any) -> None:
        self.build, self.offsets, self.rows, self.load_facts = build, offsets, rows, load_facts
        self.length = build.value("dim", [offsets], TileType(i64), axis=0)
        self.count = build.elementwise("maximum", build.elementwise("sub", self.length, 1), 0)

    def start(self, segment: Value) -> Value:
        build = self.build
        is_inside = build.value("overlap", [segment, self.length], TileType(i32), size=1)
        place, type = [self.offsets, segment, is_inside], TileType(self.offsets.dtype)
        offset = build.value("load", place, type, axes=(), **self.load_facts)
        return clipped(build, build.cast(offset, i64), self.rows)

    def bounds(self, segment: Value) -> tuple[Value, Value]:
        start, stop = self.start(segment), self.start(self.build.elementwise("add", segment, 1))
        return start, self.build.elementwise("maximum", stop, start)
