"""Tutorial 7: allocation, launches and the copy to the host, as one chain that runs on `sync()`.

A `DeviceOp` describes work and does none. The same description can be awaited, or recorded once
as a graph that a GPU repeats for the cost of a single launch.
"""

import asyncio

import tiledsl as tile


@tile.entry
def add(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    z.store(x.load_like(z) + y.load_like(z))


def doubled_sum(x, y, length):
    """2 * (x + y). The arguments may be arrays, or ops that will give arrays."""
    total = add.lazy(tile.lazy(tile.device.empty, length).partition((256,)), x, y)
    return add.lazy(total.partition((256,)), total, total)  # Used three times, it runs once.


def chain(length):
    x, y = tile.lazy(tile.device.arange, length, tile.f32), tile.lazy(tile.device.ones, length)
    return doubled_sum(x, y, length).numpy()


async def two_at_once():
    return await asyncio.gather(chain(3), chain(4))


if __name__ == "__main__":
    op = chain(1000)  # Nothing has been allocated or launched.
    result = op.sync()
    assert result.tolist() == list(range(2, 2002, 2))
    print("sync: ", result[:4])

    print("await:", *asyncio.run(two_at_once()))

    x = tile.device.zeros(1000)
    graph = doubled_sum(x, x, 1000).graph()
    for value in (1, 5):
        x[...] = value
        result = graph.launch().numpy()
        assert (result == 4 * value).all()
        print("graph:", result[:4])
