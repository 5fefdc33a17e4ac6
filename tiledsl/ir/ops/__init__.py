"""The declarations of ops. Importing this registers them all."""

from . import control, elementwise, indexed, lists, memory, scheduled, segments, sums, tiles  # noqa: F401
