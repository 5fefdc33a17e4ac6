"""Blackwell's tensor cores: one thread starts the block's product, which sums in tensor memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from ...ir.core import Op, Value
from ...ir.dtypes import DType, f4e2m1, f8e8m0
from ...ir.ops.tiles import Product, scales_of
from ...ir.types import Layout, Shape, TensorType
from .. import buffers, tensors
from ..emit.state import Emitter, Registers
from ..emit.writer import TRUE, Register, literal
from ..layouts import COLUMN, ROW, round_up
from .tensor_cores import k_step, scaled_kind
from .warpgroups import ROWS, Descriptors, Warpgroups

MOST_COLUMNS = 256
# For each dtype of factors: the kind of instruction, and the dtype's code in that kind.
_FACTORS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "f8e4m3": ("f8f6f4", 0),
    "f8e5m2": ("f8f6f4", 1),
    "f4e2m1": ("mxf4", 1),
    "u8": ("i8", 0),
    "i8": ("i8", 1),
}
_SUMS = {"f32": 1, "i32": 2}
# The fields of an instruction descriptor. The right factor's follow the left one's.
_SUMS_BIT, _FACTOR_BITS, _TRANSPOSED_BITS, _COLUMNS_BIT, _ROWS_BIT = 4, (7, 10), (15, 16), 17, 24
_NEGATED_BIT = 13
# A scaled product has no type of sums, but that of its scales, and the byte where each starts.
_POWERS_BIT, _FIRST_SCALE_BITS = 23, (29, 4)


def kind_of(product: Op) -> str:
    """Only products of one kind may follow each other onto an accumulator with no wait."""
    if scales_of(product):
        return scaled_kind(product)[0]
    return f"kind::{_FACTORS[Product.of(product).right.dtype.name][0]}"


class Tcgen05(Warpgroups):
    name = "tcgen05"
    uses_tensor_memory = True
    negates = True

    def grids(self, shape: Shape, warps: int) -> Iterator[tuple[int, int]]:
        """No two warps may own the same sums, and three warpgroups cannot share out 128 rows."""
        for down, across in super().grids(shape, warps):
            rows = round_up(shape[ROW], 16 * down)
            if down * across == warps and (down != 12 or rows % (2 * ROWS)):
                yield down, across

    def transposes(self, dtype: DType) -> bool:
        return dtype.bits <= 16 and dtype is not f4e2m1

    def takes_left_in_registers(self, dtype: DType, is_invariant: bool) -> bool:
        """Each trip would have to store an invariant one again."""
        return super().takes_left_in_registers(dtype, is_invariant) and not is_invariant

    def takes_scales(self, product: Op) -> bool:
        return product.result.shape[ROW] % tensors.LANES == 0

    def scale_layout(self, product: Op, side: int, threads: int) -> Layout:
        rows = self.accumulator_layout(product, threads).extent(side)
        return tensors.scales(scales_of(product)[side].shape, rows, threads)

    def accumulator_layout(self, product: Op, threads: int) -> Layout:
        """The columns of a right factor fill whole slabs, which take at least 32 bytes."""
        (rows, columns), warps = product.result.shape, product["warps"]
        if scales_of(product) and warps[0] == 12:  # Those would take 64 rows at a time.
            warps = 4, 3 * warps[1]
        grain = buffers.SWIZZLES[-1] // Product.of(product).right.dtype.itemsize * warps[1]
        return tensors.fragment((rows, round_up(columns, grain)), threads, warps)

    def left_layout(self, product: Op, threads: int) -> Layout:
        shape = product.result.shape[0], product["k"]
        return tensors.fragment(shape, threads, (product["warps"][0], 1))

    def lower(self, emitter: Emitter, product: Op, sums: Registers) -> Registers:
        """A tensor is emitted as its address, and whether it has been written."""
        if "delegated" in product.attributes:
            _issue(emitter, product, sums)
        else:
            with emitter.tensor_memory.issuing():
                _issue(emitter, product, sums)
        return [sums[0], TRUE]


def _describe(op: Op, rows: int, columns: int, first_scale: int) -> int:
    _, right, sums = Product.of(op)
    bits = columns // 8 << _COLUMNS_BIT | rows // 16 << _ROWS_BIT
    # To the hardware, a factor is transposed unless k runs along its buffer's rows.
    for side, is_transposed in enumerate(op["transposed"]):
        bits |= _FACTORS[right.dtype.name][1] << _FACTOR_BITS[side]
        bits |= (is_transposed != side) << _TRANSPOSED_BITS[side]
    if not (scales := scales_of(op)):
        return (
            bits
            | _SUMS[sums.dtype.name] << _SUMS_BIT
            | ("negated" in op.attributes) << _NEGATED_BIT
        )
    bits |= sum(first_scale % 4 << place for place in _FIRST_SCALE_BITS)
    return bits | (scales[0].dtype is f8e8m0) << _POWERS_BIT


def _issue(emitter: Emitter, op: Op, sums: Registers) -> None:
    (a, b, _), scales, type = Product.of(op), scales_of(op), tensors.type_of(op.result)
    a_is_transposed, b_is_transposed = op["transposed"]
    rows, width = tensors.instruction_rows(type), type.layout.extent(COLUMN)
    right = Descriptors(emitter, b, 0, is_k_major=b_is_transposed, version=1)
    right.pin()
    if not isinstance(a.type, TensorType):
        left = Descriptors(emitter, a, 0, is_k_major=not a_is_transposed, version=1)
        left.pin()

    def inside(tensor: Value, offset: Callable[..., int], *place: int) -> Register:
        start = emitter.index(emitter[tensor][0])
        return (start + offset(tensors.type_of(tensor), *place)).register

    factor = "[#1]" if isinstance(a.type, TensorType) else "#1"
    text = f"tcgen05.mma.cta_group::1.{kind_of(op)} [#0], {factor}, #2, #3, "
    text += "[#5], [#6], #4;" if scales else "#4;"
    steps = enumerate(range(0, op["k"], k_step(b.dtype)))
    pieces = range(0, type.layout.extent(ROW), rows), range(0, width, MOST_COLUMNS)
    for (step, k), row, column in itertools.product(steps, *pieces):
        group = step * scaled_kind(op)[1] if scales else 0
        emitter.writer.asm(
            text,
            inside(Product.of(op).accumulator, tensors.offset, row, column),
            inside(a, tensors.offset, row, k)
            if isinstance(a.type, TensorType)
            else left.at(row, k),
            right.at(column, k),
            literal(_describe(op, rows, min(width - column, MOST_COLUMNS), group)),
            TRUE if k else sums[1],
            *(inside(s, tensors.scale_offset, at, group) for s, at in zip(scales, (row, column))),
        )
