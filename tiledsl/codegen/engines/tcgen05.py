"""Blackwell's tensor cores: one thread starts the block's product, which sums in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir.core import Op
from ...ir.dtypes import DType
from ...ir.ops.tiles import Product
from ...ir.types import Layout, Shape, TensorType
from .. import buffers, tensors
from ..emit.state import Emitter, Registers
from ..emit.writer import TRUE, literal
from ..layouts import COLUMN, ROW, round_up
from .tensor_cores import k_step
from .warpgroups import ROWS, Descriptors, Warpgroups

MOST_COLUMNS = 256
# For each dtype of factors: the kind of instruction, and the dtype's code in that kind.
_FACTORS = {
    "f16": ("f16", 0),
    "bf16": ("f16", 1),
    "tf32": ("tf32", 2),
    "f8e4m3": ("f8f6f4", 0),
    "f8e5m2": ("f8f6f4", 1),
    "u8": ("i8", 0),
    "i8": ("i8", 1),
}
_SUMS = {"f32": 1, "i32": 2}
# The fields of an instruction descriptor. The right factor's follow the left one's.
_SUMS_BIT, _FACTOR_BITS, _TRANSPOSED_BITS, _COLUMNS_BIT, _ROWS_BIT = 4, (7, 10), (15, 16), 17, 24


def kind_of(product: Op) -> str:
    """Only products of one kind may follow each other onto an accumulator with no wait."""
    return _FACTORS[Product.of(product).right.dtype.name][0]


class Tcgen05(Warpgroups):
    name = "tcgen05"
    uses_tensor_memory = True

    def grids(self, shape: Shape, warps: int) -> Iterator[tuple[int, int]]:
        """No two warps may own the same sums, and three warpgroups cannot share out 128 rows."""
        for down, across in super().grids(shape, warps):
            rows = round_up(shape[ROW], 16 * down)
            if down * across == warps and (down != 12 or rows % (2 * ROWS)):
                yield down, across

    def transposes(self, dtype: DType) -> bool:
        return dtype.bits <= 16

    def accumulator_layout(self, product: Op, threads: int) -> Layout:
        """The columns of a right factor fill whole slabs, which take at least 32 bytes."""
        (rows, columns), warps = product.result.shape, product["warps"]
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


def _describe(op: Op, rows: int, columns: int) -> int:
    _, right, sums = Product.of(op)
    bits = (
        _SUMS[sums.dtype.name] << _SUMS_BIT | columns // 8 << _COLUMNS_BIT | rows // 16 << _ROWS_BIT
    )
    # To the hardware, a factor is transposed unless k runs along its buffer's rows.
    for side, is_transposed in enumerate(op["transposed"]):
        bits |= _FACTORS[right.dtype.name][1] << _FACTOR_BITS[side]
        bits |= (is_transposed != side) << _TRANSPOSED_BITS[side]
    return bits


def _issue(emitter: Emitter, op: Op, sums: Registers) -> None:
    (a, b, _), type = Product.of(op), tensors.type_of(op.result)
    a_is_transposed, b_is_transposed = op["transposed"]
    rows, width = tensors.instruction_rows(type), type.layout.extent(COLUMN)
    right = Descriptors(emitter, b, 0, is_k_major=b_is_transposed, version=1)
    right.pin()
    if not isinstance(a.type, TensorType):
        left = Descriptors(emitter, a, 0, is_k_major=not a_is_transposed, version=1)
        left.pin()
    factor = "[#1]" if isinstance(a.type, TensorType) else "#1"
    text = f"tcgen05.mma.cta_group::1.kind::{kind_of(op)} [#0], {factor}, #2, #3, #4;"
    address = emitter.index(sums[0])
    for k in range(0, op["k"], k_step(b.dtype)):
        for row in range(0, type.layout.extent(ROW), rows):
            if isinstance(a.type, TensorType):
                first = (emitter.index(emitter[a][0]) + tensors.offset(a.type, row, k)).register
            else:
                first = left.at(row, k)
            for column in range(0, width, MOST_COLUMNS):
                description = literal(_describe(op, rows, min(width - column, MOST_COLUMNS)))
                target, adds = address + tensors.offset(type, row, column), TRUE if k else sums[1]
                emitter.writer.asm(
                    text, target.register, first, right.at(column, k), description, adds
                )
