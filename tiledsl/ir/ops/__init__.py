"""The declarations of ops. Importing this registers them all."""

from . import arrays, control, elementwise, indexed, lists, memory, scheduled, segments, sums, tiles  # noqa: F401
