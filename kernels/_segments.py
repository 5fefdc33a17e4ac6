"""Shares out blocks among segments of rows, whose lengths are known only on the device.

Segment `s` has the rows from `offsets[s]` to `offsets[s + 1]`. Its blocks start at number
`offsets[s] // rows + s`, which leaves each segment enough of them, and at most one to spare.
"""

import tiledsl as tile


def count_blocks(total_rows: int, segments: int, rows: int) -> int:
    return total_rows // rows + segments


def locate(offsets: tile.Tensor, rows: int, block: int) -> tuple[int, int]:
    """The segment of a block, and its first row. A spare block's row lies past the segment."""
    low, high = 0, offsets.shape[0] - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] // rows + middle <= block else (low, middle)
    # The bounds tell the compiler that the segment is an index which TMA can take.
    segment = min(max(low, 0), offsets.shape[0])
    earlier = block - segment - offsets[segment] // rows
    return segment, offsets[segment] + earlier * rows if earlier >= 0 else offsets[segment + 1]
