"""The declarations of ops. Importing this registers them all."""

from . import control, elementwise, indexed, memory, scheduled, tiles  # noqa: F401
