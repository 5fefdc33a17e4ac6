"""The words of `explain()`'s remarks. A test applies each remedy, and sees its remark go."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..errors import Location


class Miss(enum.StrEnum):
    """A fast path that the code does not take."""

    VECTORS = "16-byte vectors"
    AHEAD = "loading ahead"
    STAGES = "more stages"
    TMA = "TMA"
    TMA_STORE = "a store by TMA"
    STRAIGHT_COPY = "copying straight to shared memory"
    TENSOR_CORES = "tensor cores"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"
    OVERLAPPING_WGMMAS = "overlapping wgmmas"
    ROTATION = "running this product under the next trip's work"
    UNMASKED_TRIPS = "skipping this mask where it keeps everything"
    NO_RELAYOUT = "avoiding a relayout"
    NO_SHUFFLES = "a loop without shuffles"
    FEWER_ATOMICS = "fewer atomics"
    NATIVE_ATOMICS = "an atomic of one instruction"
    NO_SPILLS = "keeping every tile in registers"
    CLUSTER = "spreading a large tile over a cluster of blocks"
    SMALL_BLOCKS = "overlapping one block's loads with another's arithmetic"
    PRODUCER = "a producer that loads by TMA"
    WHOLE_TILES = "passing whole tiles through shared memory"
    ONE_STORE = "storing each block's total once"
    ALL_BLOCKS = "running every block side by side"


class Remedy(enum.StrEnum):
    # Arrays and places
    ALIGN_ROWS = "make the array's address, row length and strides multiples of 16 bytes"
    ALIGN_PLACE = "start the tile, and cut any mask, at multiples of 16 bytes, such as `16 * i`"
    WIDEN_TILE = "make the tile a multiple of 16 bytes long on that axis"
    CONTIGUOUS = "make the array contiguous along a long axis of the tile"
    COUNTING_INDICES = "index the contiguous axis by a plain `tile.iota`"
    OTHER_ARRAY = "write to another array than the one that is read"
    PASS_VIEW = "pass the view as an argument, and narrow it only by plain slices"
    WHOLE_ROWS = "leave the contiguous axis unsliced, with tiles a multiple of 128 bytes wide"
    SCALAR_PLACES = "work out the place from scalars and read-only arrays"
    # Tiles and options
    SMALLER_TILES = "use smaller tiles"
    LONGER_TILES = "if the array allows, use tiles that are longer on the reduced axis"
    MORE_WARPS = "raise num_warps"
    ONE_WARP = "set num_warps=1"
    UNSET_WARPS = "leave num_warps unset"
    UNSET_STAGES = "leave stages unset"
    # Loops
    PLAIN_RANGE = "loop over a `range` with a constant step, and do not break"
    PLACE_FROM_INDEX = "work out the place from the loop's index"
    LOAD_BEFORE_BRANCH = "load before the `if`"
    ASSERT_OUTSIDE = "assert outside the loop"
    BRANCH_ON_INDEX = "put the mask under an `if` on the loop's index"
    SUM_AFTER_LOOP = "use the product's sum only after the loop"
    REDUCE_AFTER_LOOP = "carry a tile of partial results, and reduce it after the loop"
    MOVE_OUTSIDE = "rearrange the tile before or after the loop"
    # Products
    NARROW_FACTORS = "cast the factors to f16, or from sm_80 on to bf16 or tf32"
    SUM_IN_32_BITS = "use factors of 8 or 16 bits, and sum in f32 or i32"
    LARGER_PRODUCT = "use tiles of 16x8x8 or more"
    TALLER_TILES = "if the array has the rows, use tiles of 64 rows or more"
    WHOLE_DEPTH = "make the summed axis of the tiles a multiple of 32 bytes"
    SUMMED_AXIS_CONTIGUOUS = "store the array with the summed axis contiguous"
    PAD_WITH_ZERO = "load both factors with `pad=0`"
    STORE_CONVERTED = "keep the array in the factor's dtype"
    GATHER_LINES = "gather rows of a multiple of 128 bytes, in tiles of a multiple of 64 rows"
    FACTOR_AS_LOADED = "multiply the tile as it is loaded, and do the rest to the product"
    COMPUTED_ON_LEFT = "transpose the product, so that the computed factor is the left one"
    ROWS_FOR_EACH_WARP = "use tiles with 16 rows for each warp"
    PRODUCT_APART = "give the product a kernel of its own"
    # Stores
    FILL_FIRST = "fill the tile's gaps, and store it with no mask"
    STORE_WHOLE_ROWS = "store to a contiguous array whose rows are a multiple of 8 long"
    STORE_ONCE = "store once, in a kernel that reads no array that it writes"
    FILL_WARPS = "use multiples of 64 rows and 16 columns"
    # Exchanges, atomics and sums
    LOAD_PARTS = "load and store the parts one by one"
    LOAD_IN_SHAPE = "work it out in an earlier kernel, and load it in the shape that is needed"
    UPDATE_AFTER_LOOP = "combine the updates in a tile, and send that after the loop"
    OWN_OUTPUT = "give each block its own part of the array, to add up and store"
    DROP_OLD_VALUES = "do not use the old values"
    NATIVE_DTYPE = "update an array of i32, or add to one of f32"
    FIXED_PLACE = "add smaller tiles, to a place that changes only with the block"
    INDEX_BY_BLOCK = "index the sum by tile.block_id along more axes"
    UNORDERED = "set the option ordered=False"


Cause = tuple[str, tuple[Remedy, ...]]
"""A reason, and its remedies."""


class Remark(NamedTuple):
    location: Location | None
    missed: Miss
    reason: str
    remedies: tuple[Remedy, ...]
    """Any one of them may do. There are none if no cure is known."""
    share: float = 0
    """Of a block's time, as a rough estimate. A pass leaves it to `inspection`."""

    @property
    def remedy(self) -> str:
        return "; or ".join(self.remedies)
