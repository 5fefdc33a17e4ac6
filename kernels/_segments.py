"""Shares out blocks among segments of rows, whose lengths are known only on the device.

Segment `s` has the rows from `offsets[s]` to `offsets[s + 1]`. Its blocks start at number
`offsets[s] // rows + s`, which leaves each segment enough of them, and at most one to spare.
"""

import tiledsl as tile


def count_blocks(total_rows: int, segments: int, rows: int) -> int:
    return total_rows // rows + segments


def locate(offsets: tile.Tensor, rows: int, block: int) -> tuple[int, int]:
    """The segment of a block, and its first row. A spare block's row lies past the segment."""
    s, beyond = 0, offsets.shape[0] - 1
    while beyond - s > 1:
        middle = (s + beyond) // 2
        s, beyond = (middle, beyond) if offsets[middle] // rows + middle <= block else (s, middle)
    earlier = block - s - offsets[s] // rows
    return s, offsets[s] + earlier * rows if earlier >= 0 else offsets[s + 1]
