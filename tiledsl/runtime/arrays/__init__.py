"""Arrays: `tile.Array`, its memory and transfers, and views of other libraries' arrays."""

from .array import Array
from .specs import Partitioned, Ragged, Spec, partition, spec

# Stored pickles find `Partitioned` and `Spec` here.
__all__ = ["Array", "Partitioned", "Ragged", "Spec", "partition", "spec"]
