"""Tutorial 1: a kernel runs once for each block of a grid.

With no output to cut into pieces, the launch names the grid: `hello[2, 2, 1]()`.
Blocks run in any order, so the lines may too.
"""

import tiledsl as tile


@tile.entry
def hello():
    x, y, z = tile.block_id(0), tile.block_id(1), tile.block_id(2)
    grid = tile.num_blocks(0), tile.num_blocks(1), tile.num_blocks(2)
    print(f"Hello from block ({x}, {y}, {z}) of {grid}")


if __name__ == "__main__":
    hello[2, 2, 1]()
