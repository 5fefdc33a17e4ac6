"""What the passes ask of a way to multiply matrices."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from ...ir.core import Op
from ...ir.dtypes import DType
from ...ir.types import Layout, Shape
from ..advice import Miss, Remedy
from ..emit.state import Emitter, Registers
from ..targets import Options, Target


class Obstacle(NamedTuple):
    """Why an engine cannot take a product, in the words of a remark."""

    missed: Miss
    reason: str
    remedy: Remedy


class Engine(abc.ABC):
    name: str
    uses_tensor_cores = False
    uses_tensor_memory = False
    negates = False
    """Whether its instruction can subtract. If not, the sums change sign before and after."""
    converts_left_cheaply = False
    """Whether it is worth transposing a product, to have a factor in registers on the left."""

    def takes(self, dtype: DType) -> bool:
        """Whether it is meant for such factors at all. If not, it is passed over in silence."""
        return True

    def obstacle(self, product: Op, target: Target, options: Options) -> Obstacle | None:
        return None

    def takes_fp8(self, target: Target, options: Options) -> bool:
        """If not, fp8 factors become f16 first, which is exact."""
        return False

    def takes_scales(self, product: Op) -> bool:
        """For a target that offers them: whether it would for this product's shape."""
        return True

    def scale_layout(self, product: Op, side: int, threads: int) -> Layout:
        """Each four registers hold neighbouring scales of one row."""
        raise NotImplementedError

    @abc.abstractmethod
    def warps_for(self, products: list[Op], area: int, is_chained: bool, target: Target) -> int:
        """The warps for a kernel whose accumulators, or else largest tile, have this area."""

    def attributes(self, shape: Shape, warps: int, is_chained: bool) -> dict[str, Any]:
        """What it records in a product of this shape. `is_chained` if one feeds another."""
        return {}

    def padded_k(self, dtype: DType, k: int) -> int:
        return k

    def transposes(self, dtype: DType) -> bool:
        """Whether a buffer may hold a factor either way round. If not, k runs along its rows."""
        return True

    def takes_left_in_registers(self, dtype: DType, is_invariant: bool) -> bool:
        return False

    def column_grain(self, accumulator: Layout) -> int:
        """A right factor's buffer has to start a slab at each multiple of this, unless it is 0."""
        return 0

    @abc.abstractmethod
    def accumulator_layout(self, product: Op, threads: int) -> Layout: ...

    def left_layout(self, product: Op, threads: int) -> Layout:
        """For a left factor that stays in registers."""
        raise NotImplementedError

    @abc.abstractmethod
    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        """Add the product to `sums`, the accumulator's registers."""
