"""The declarations of ops. Importing this registers them all."""

from . import (  # noqa: F401
    arrays,
    control,
    elementwise,
    gradients,
    indexed,
    lists,
    memory,
    scaled,
    scheduled,
    segments,
    sums,
    tensor_memory,
    tiles,
)
