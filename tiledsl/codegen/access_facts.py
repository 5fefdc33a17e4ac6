"""How a launch lets each access reach memory: in which vectors, and whether TMA can take it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ir.analysis.contiguity import Contiguity
from ..ir.analysis.offsets import split_constant
from ..ir.analysis.ranges import IntegerRanges, Range, hull
from ..ir.analysis.symbols import gcd
from ..ir.core import Op, Value
from ..ir.ops.indexed import INDEXED, Indexing
from ..ir.ops.memory import Access, accessed_tile, is_signed

VECTOR_BYTES = 16
LINE_BYTES = 128
MAX_BOX_RANK = 5
LONGEST_DENSE_ROW = 9
FARTHEST_BOX = (1 << 31) - (1 << 21)
"""A window that starts farther from 0 than this is moved here, to fit TMA's 32-bit coordinates."""
_FINER = "shift", "unit_axis", "dense", "clipped", "bins"


class Items(NamedTuple):
    """What all the arrays of a list have in common. Strides and the alignment count elements."""

    extents: tuple[Range, ...]
    strides: tuple[Range, ...]
    alignment: int


class Geometry(NamedTuple):
    """An array without its data. Strides count elements, and are 0 on axes of extent 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int
    """The address, modulo `VECTOR_BYTES`."""
    items: Items | None = None
    """If it is the table of a list."""
    is_workspace: bool = False
    """Its address is known only as the launch starts, which is too late for a tensor map."""


class AccessFacts(NamedTuple):
    contiguous: int | None = None
    """The tile axis along which neighbours in the tile are neighbours in memory."""
    vector: int = 1
    """Runs of this many elements along that axis are aligned, and masked alike."""
    whole_vectors: bool = True
    """No run is cut by the edge."""
    boxed: bool = False
    """The access is a box of the array, clipped only by the array, as TMA needs."""
    row_boxed: bool = False
    """It is no such box, but each of its rows is one, or else is wholly missing."""
    shift: int = 0
    """Unless 0: a load starts this many elements past a 16-byte vector, in an array of whole
    vectors, and only that array clips it."""
    unit_axis: int | None = None
    """For indices: an array axis with a stride of 1, along which any vectors lie."""
    dense: tuple[int, ...] | None = None
    """For whole rows too short for a vector, which follow each other in memory: the tile axis
    along which they do, and the elements in a vector. The first row starts on one. If a row is
    itself a small matrix, its other axis comes last."""
    clipped: bool = False
    """The load overlaps others, and only the array's ends clip it."""
    bins: int = 0
    """Unless 0: an update is worth tallying, and its tiles of indices reach no more elements."""

    def coarse(self, op: Op) -> AccessFacts:
        """Without what it knows of an indexed array's sizes, or of an access's neighbours."""
        if op.kind == "atomic":
            return AccessFacts(self.contiguous)
        return self._replace(**{name: self._field_defaults[name] for name in _FINER})

    def attributes(self) -> dict[str, Any]:
        """As an op records them."""
        return {
            name: fact
            for name, fact in self._asdict().items()
            if name not in _FINER or fact != self._field_defaults[name]
        }


def widest_run(access: Op) -> int:
    """A shifted load makes whole vectors out of aligned ones."""
    is_shifted = "shift" in access.attributes
    return VECTOR_BYTES // access.result.dtype.itemsize if is_shifted else int(access["vector"])


def access_facts(
    op: Op, arrays: dict[Value, Geometry], ranges: IntegerRanges, trusts_bounds: bool = True
) -> AccessFacts:
    alignment, strides = _memory_of(op.operands[0], arrays, ranges)
    units = [axis for axis, stride in enumerate(strides) if stride.point == 1]
    shape, contiguity = accessed_tile(op).shape, Contiguity(ranges, trusts_bounds)

    def vector(array_axis: int, tile_axis: int, *limits: int) -> int:
        others = (stride.multiple for axis, stride in enumerate(strides) if axis != array_axis)
        return int(gcd(alignment, shape[tile_axis], *others, *limits))

    if op.kind in INDEXED:
        _, mask, indices, _ = Indexing.of(op)
        best = AccessFacts(max((axis for axis, size in enumerate(shape) if size > 1), default=None))
        best = best._replace(unit_axis=max(units, default=None))
        for unit in units:
            steady = mask, *indices[:unit], *indices[unit + 1 :]
            for axis in range(len(shape)):
                constant = (contiguity.constant(value, axis) for value in steady)
                length = vector(unit, axis, contiguity.counting(indices[unit], axis), *constant)
                best = AccessFacts(axis, length, unit_axis=unit) if length > best.vector else best
        # A workspace's other accesses never go by TMA, but exports have them down as `boxed`.
        if op.kind == "atomic" and (whole := arrays.get(op.operands[0])) and not whole.is_workspace:
            itemsize = op.operands[0].dtype.itemsize
            is_aligned = best.vector * itemsize == VECTOR_BYTES
            return best._replace(boxed=is_aligned and _suits_tma(whole, itemsize))
        return best

    access = Access.of(op)
    contiguous = [i for i, axis in enumerate(access.axes) if axis in units and shape[i] > 1]
    if not contiguous:
        return AccessFacts()
    axis, unit = contiguous[-1], access.axes[contiguous[-1]]
    masks = (contiguity.constant(mask, axis) for mask in access.rest[1:])
    starts = access.origins[unit], access.skips.get(unit, access.origins[unit])
    length = vector(unit, axis, *(ranges[start].multiple for start in starts), *masks)
    facts = AccessFacts(axis, length, ranges[access.counts[unit]].multiple % length == 0)
    geometry, itemsize = arrays.get(access.array), access.array.dtype.itemsize
    if rows := _dense_rows(op, axis, alignment, strides, ranges):
        return facts._replace(dense=rows)
    if geometry and op.kind == "load" and length * itemsize < VECTOR_BYTES:
        terms, distance = split_constant(access.origins[unit])
        extent, most = geometry.shape[unit], VECTOR_BYTES // itemsize
        is_regular = vector(unit, axis, extent, *(ranges[term].multiple for term in terms)) == most
        if is_regular and _is_clipped_by_array(access, unit, shape[axis], extent, ranges):
            return facts._replace(shift=distance % most)
    if length * itemsize < VECTOR_BYTES or not geometry or not _suits_tma(geometry, itemsize):
        return facts
    sides = enumerate(zip(access.box(shape), geometry.shape))
    clipped = [_is_clipped_by_array(access, axis, *side, ranges) for axis, side in sides]
    # An axis of extent 1 may be broadcast, and then rows past its end are present.
    can_cut = all(is_box or extent > 1 for is_box, extent in zip(clipped, geometry.shape))
    row_boxed = clipped[unit] and can_cut and not all(clipped)
    return facts._replace(boxed=all(clipped), row_boxed=row_boxed)


def window_facts(load: Op, arrays: dict[Value, Geometry], ranges: IntegerRanges) -> AccessFacts:
    """Of a load that overlaps others."""
    facts, access = access_facts(load, arrays, ranges), Access.of(load)
    if facts.contiguous is None or facts.dense or not (geometry := arrays.get(access.array)):
        return facts
    sides = ((a, size, geometry.shape[a]) for a, size in zip(access.axes, load.result.shape))
    # Before the start, a load that is one element thick has no skip that others could share.
    is_clipped = all(
        _is_clipped_by_array(access, axis, size, extent, ranges)
        and (axis in access.skips or ranges[access.origins[axis]].low >= 0)
        for axis, size, extent in sides
    )
    return facts._replace(clipped=is_clipped)


def _dense_rows(
    op: Op, axis: int, alignment: int, strides: list[Range], ranges: IntegerRanges
) -> tuple[int, ...] | None:
    access, tile, inner = Access.of(op), accessed_tile(op), list[int]()
    width, most = 1, VECTOR_BYTES // tile.dtype.itemsize
    while len(inner) < 2 and not access.skips:
        inner, width, own = [*inner, axis], width * tile.shape[axis], access.axes[axis]
        is_whole = ranges[access.origins[own]].point == 0
        is_whole = is_whole and ranges[access.counts[own]].low >= tile.shape[axis]
        if width > LONGEST_DENSE_ROW or width % most == 0 or not is_whole:
            return None
        rows = (
            n for n, a in enumerate(access.axes) if tile.shape[n] > 1 and strides[a].point == width
        )
        if (row := next(rows, None)) is None:
            return None
        taken = [access.axes[each] for each in (*inner, row)]
        others = (stride.multiple for a, stride in enumerate(strides) if a not in taken)
        if gcd(alignment, width * ranges[access.origins[taken[-1]]].multiple, *others) == most:
            return row, most, *inner[1:]
        axis = row
    return None


def splits_lines(load: Op, arrays: dict[Value, Geometry]) -> bool:
    """Whether a matrix's pitch makes its rows straddle more cache lines than their length needs."""
    access = Access.of(load)
    if access.array not in arrays:
        return False
    strides, itemsize = arrays[access.array].strides, access.array.dtype.itemsize
    sides = sorted(
        (strides[a], size) for a, size in zip(access.axes, load.result.shape) if size > 1
    )
    if len(sides) != 2 or sides[0][0] != 1:
        return False
    (_, length), (pitch, _) = sides
    return pitch * itemsize % gcd(length * itemsize, LINE_BYTES) != 0


def is_small(array: Value, arrays: dict[Value, Geometry]) -> bool:
    """Whether no extent, and no distance between two elements, is over `FARTHEST_BOX`."""
    op = array.op
    if op is None:
        shape, strides, *_ = arrays[array]
    elif op.kind == "item":
        items = arrays[op.operands[0]].items
        assert items is not None
        shape, strides = (tuple(max(-r.low, r.high) for r in each) for each in items[:2])
    else:  # A `view` or a `pointer` may reach anywhere.
        sources = op.operands[: 2 if op.kind == "choose" else 1]
        is_part = op.kind in ("window", "restride", "choose")
        return is_part and all(is_small(source, arrays) for source in sources)
    span = sum(abs(extent * stride) for extent, stride in zip(shape, strides))
    return max(span, *shape, 0) <= FARTHEST_BOX


def _memory_of(
    array: Value, arrays: dict[Value, Geometry], ranges: IntegerRanges
) -> tuple[int, list[Range]]:
    """An array's alignment and its strides, in elements."""
    op = array.op
    if op is None:
        alignment = gcd(arrays[array].misalignment, VECTOR_BYTES) // array.dtype.itemsize
        return alignment, [Range.exactly(stride) for stride in arrays[array].strides]
    if op.kind == "item":
        items = arrays[op.operands[0]].items
        assert items is not None
        return items.alignment, list(items.strides)
    if op.kind == "pointer":
        nbytes = gcd(ranges[op.operands[0]].multiple, VECTOR_BYTES)
        return max(nbytes // array.dtype.itemsize, 1), [Range.exactly(1)]
    alignment, strides = _memory_of(op.operands[0], arrays, ranges)
    if op.kind == "choose":
        other_alignment, others = _memory_of(op.operands[1], arrays, ranges)
        return gcd(alignment, other_alignment), list(map(hull, strides, others))
    start, *sizes = (ranges[operand] for operand in op.operands[1:])
    if op.kind in ("view", "restride"):
        return gcd(alignment, start.multiple), sizes[array.rank :]
    stride = strides[op["axis"]]
    if sizes[0].low <= 1:  # The window may repeat, with a stride of zero.
        strides[op["axis"]] = Range(min(stride.low, 0), max(stride.high, 0), stride.multiple)
    return gcd(alignment, start.multiple * stride.multiple), strides


def _suits_tma(geometry: Geometry, itemsize: int) -> bool:
    return len(geometry.shape) <= MAX_BOX_RANK and all(
        0 < extent < 1 << 31 and (0 < stride * itemsize < 1 << 40 or extent == 1)
        for extent, stride in zip(geometry.shape, geometry.strides)
    )


def _is_clipped_by_array(
    access: Access, axis: int, size: int, extent: int, ranges: IntegerRanges
) -> bool:
    origin, count, skip = access.origins[axis], access.counts[axis], access.skips.get(axis)
    place, overlap = ranges[origin], count.made_by("overlap")
    overhang = skip.made_by("overhang") if skip else None
    # A load that is one element thick gives zeros before the start too. TMA stores nothing there.
    may_precede = size == 1 and overlap is not None and not access.rest and not is_signed(overlap)
    if not (overhang and overhang.operands == [origin] if skip else place.low >= 0 or may_precede):
        return False
    is_near = place.low >= -FARTHEST_BOX and place.high + size < 1 << 31
    if not is_near and not (overlap and is_signed(overlap) and extent <= FARTHEST_BOX):
        return False
    if overlap:
        start, limit = overlap.operands
        return bool(start == origin and overlap["size"] == size and ranges[limit].point == extent)
    return ranges[count].low >= size and place.high + size <= extent
