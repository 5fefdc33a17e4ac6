"""Helpers for testing and timing kernels. These two need no test framework.

`tiledsl.testing.plugin` is a pytest plugin, and `tiledsl.testing.snapshots` extends syrupy.
"""

from ._comparing import assert_matches_interpreter
from ._timing import seconds_per_call

__all__ = ["assert_matches_interpreter", "seconds_per_call"]
