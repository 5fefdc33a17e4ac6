"""Chooses the number of warps, and for each mma its engine and its grid of warps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.core import Kernel, Op, Value
from ...ir.dtypes import f16
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import READS
from ...ir.ops.tiles import Product, scales_of
from ...ir.rewrite import Rewriter
from ..engines import ENGINES, engine_of
from ..engines.engine import Engine, Obstacle
from ..journal import remark
from ..layouts import blocked, ceil_div, power_of_two
from ..targets import WARP, Target
from . import pressure
from .context import PassContext
from .pipeline.operands import fetchable_load
from .scaling import settle_scales

ELEMENTS_PER_THREAD = 32
TERMS_PER_HELD = 8
MAX_ELEMENTS_PER_THREAD = 2048
_LONG = "tanh", "erf", "log", "log1p", "expm1", "pow", "sin", "cos"
CROWDED_THREAD = 256
"""Registers that hold tiles. Warps are added to keep a thread within that."""
CROWDED_LOOP = 192
"""The same, if a loop waits for reductions. Only other warps fill those waits."""


def choose_warps(kernel: Kernel, context: PassContext) -> Kernel:
    """Chooses the number of warps, and for each mma its engine and its grid of warps."""
    kernel = settle_scales(kernel, lambda op: _takes_scales(op, context))
    kernel = _Widener(kernel, context).run()
    products = kernel.find("mma")
    for op in products:
        engine, obstacle = fastest_engine(op, context)
        op.attributes.update(engine=engine.name, k=Product.of(op).left.shape[1])
        if obstacle:
            remark(op.location, *obstacle)
    if products:
        largest = largest_tile(kernel)
        size = math.prod(largest.shape) if largest else 1
        suited = _for_products(products, size, context.target)
    else:
        suited = _for_tiles(kernel, _held_size(kernel))
    warps = kernel.attributes["warps"] = context.options.num_warps or suited
    is_chained = _is_chained(products)
    for op in products:
        op.attributes |= engine_of(op).attributes(op.result.shape, warps, is_chained)
    return kernel


def _is_chained(products: list[Op]) -> bool:
    """If one product feeds another, each warp should hold whole rows."""
    lefts = [Product.of(op).left for op in products]
    return any(left.dtype.bits == 16 and fetchable_load(left) is None for left in lefts)


class _Widener(Rewriter):
    """Multiplies fp8 as f16 where its engine does not take it."""

    def __init__(self, kernel: Kernel, context: PassContext) -> None:
        super().__init__(kernel)
        self.context = context

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.kind != "mma" or not Product.of(op).left.dtype.is_fp8 or scales_of(op):
            return self.copy(op)
        if fastest_engine(op, self.context)[0].takes_fp8(self.context.target, self.context.options):
            return self.copy(op)
        *factors, total = self.operands(op)
        return self.copy(op, [*(self.builder.cast(factor, f16) for factor in factors), total])


def _takes_scales(product: Op, context: PassContext) -> bool:
    engine = fastest_engine(product, context)[0]
    is_offered = engine.name in context.target.scaled_engines and not context.options.precise
    return is_offered and engine.takes_scales(product)


def fastest_engine(product: Op, context: PassContext) -> tuple[Engine, Obstacle | None]:
    """It comes with what stopped the next faster one. The slowest takes everything."""
    last, dtype = None, Product.of(product).left.dtype
    for engine in (ENGINES[name] for name in context.target.engines if ENGINES[name].takes(dtype)):
        if (obstacle := engine.obstacle(product, context.target, context.options)) is None:
            break
        last = obstacle
    return engine, last


def largest_tile(kernel: Kernel) -> Value | None:
    """Of the tiles that registers will hold: all but those that go straight to an mma."""
    tiles = [
        value
        for op in kernel.body.walk()
        if op.kind not in ("permute", "reshape")
        for value in (*op.operands, *(op.results if op.kind != "load" else ()))
        if value.is_tile and not (op.kind == "mma" and fetchable_load(value))
    ]
    return max(tiles, key=lambda tile: math.prod(tile.shape), default=None)


def oversized_tile(kernel: Kernel) -> Value | None:
    """A tile that the kernel's warps cannot hold."""
    tile, most = largest_tile(kernel), kernel.attributes["warps"] * WARP * MAX_ELEMENTS_PER_THREAD
    return tile if tile and math.prod(tile.shape) > most else None


def _held_size(kernel: Kernel) -> int:
    """Of the largest tile. Terms that are spread out of smaller tiles only to be reduced are never
    all alive, and the more a thread has of them, the more often it uses what it has loaded."""
    spread, sizes = set[Value](), [1]
    for op in kernel.body.walk():
        tiles = [value for value in op.operands if value.is_tile]
        if op.kind == "broadcast" or (op.kind in ELEMENTWISE and tiles and spread >= set(tiles)):
            spread.add(op.result)
        else:
            fleeting = spread if op.kind == "reduce" else ()
            held = (v for v in (*tiles, *op.results) if v.is_tile)
            sizes += [math.prod(v.shape) // (TERMS_PER_HELD if v in fleeting else 1) for v in held]
    return max(sizes)


def _for_tiles(kernel: Kernel, size: int) -> int:
    repeated = {op.kind for op in kernel.repeated()}
    # A loop that never waits for memory would only wait for the other warps.
    if size <= WARP * ELEMENTS_PER_THREAD and "reduce" in repeated and repeated.isdisjoint(READS):
        return _to_spare_registers(kernel, size)
    # More warps on a small tile hide more latency, unless they have to trade partial results.
    few = power_of_two(ceil_div(size, WARP * (8 if kernel.find("reduce", "scan") else 4)), 4)
    # Sixteen warps would pad a tile that is only a little too large for eight.
    most = 16 if size > 12 * WARP * ELEMENTS_PER_THREAD else 8
    many = power_of_two(ceil_div(size, WARP * ELEMENTS_PER_THREAD), most)
    many = max(many, _to_spare_registers(kernel, size))
    # To find registers for many long formulas at once, ptxas would put off the loads.
    if not kernel.find("reduce", "scan") and any(op.result.is_tile for op in kernel.find(*_LONG)):
        many = max(many, power_of_two(ceil_div(size, WARP * ELEMENTS_PER_THREAD // 2), 8))
    # Thirty-two warps leave a thread only 64 registers, so they come last.
    if size > 16 * WARP * 2 * ELEMENTS_PER_THREAD:
        return 32
    return _without_padding(kernel, size) if max(few, many) == 4 else max(few, many)


def _without_padding(kernel: Kernel, size: int) -> int:
    """About four warps. A loop of reductions is short of registers, and padding takes them too."""
    repeated = kernel.repeated()
    loads = [op for op in kernel.find("load") if op in repeated]
    load = next((op for op in loads if math.prod(op.result.shape) == size), None)
    if load is None or repeated.isdisjoint(kernel.find("reduce")):
        return 4

    def is_exact(warps: int) -> bool:
        layout = blocked(load.result.shape, warps * WARP, load["contiguous"], load["vector"])
        return layout.register_count * warps * WARP == size

    return next(filter(is_exact, (4, 3, 5, 7, 2)), 4)


def _to_spare_registers(kernel: Kernel, size: int) -> int:
    """Where many tiles are alive at once, a thread takes fewer elements of each."""
    if size <= 4 * WARP * 8:
        return 1
    words, reduces = (
        pressure.peak_words(kernel),
        kernel.repeated().intersection(kernel.find("reduce")),
    )
    busy = power_of_two(ceil_div(words, WARP * CROWDED_LOOP), 8) if reduces else 1
    return max(power_of_two(ceil_div(words, WARP * CROWDED_THREAD), 16), busy)


def _for_products(products: list[Op], largest_size: int, target: Target) -> int:
    """The fastest engine that is used decides."""
    area = max(sum(math.prod(op.result.shape) for op in products), largest_size)
    name = min((op["engine"] for op in products), key=target.engines.index)
    own = [op for op in products if op["engine"] == name]
    return ENGINES[name].warps_for(own, area, _is_chained(products), target)
