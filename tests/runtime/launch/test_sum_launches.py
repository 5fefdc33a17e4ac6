"""A launch with a `tile.Sum` is several kernels and a workspace, but goes wherever one can."""

import numpy as np
import pytest
from support import assert_equal, poison, whole
from support.host import copy_slowly, counting_long_launches
from support.sums import anew, column_sums, histogram

import tiledsl as tile
from tiledsl.device import asarray, empty, full
from tiledsl.runtime import driver

SHAPE, GRID = (24, 20), (3, 2)


@pytest.mark.parametrize("blocks", [3, 1], ids=["with a workspace", "in place"])
def test_later_launches_have_plans(any_gpu, blocks):
    kernel = anew(column_sums)[blocks, 2]
    xs = [whole((8 * blocks, 20), seed=seed) for seed in range(4)]
    arrays = [(full(20, np.nan), asarray(x)) for x in xs]
    for pair in arrays[:2]:
        kernel(*pair)
    with counting_long_launches() as long_launches:
        assert all(kernel(total, x) is total for total, x in arrays[2:])
    assert not long_launches.called
    assert_equal([total.numpy() for total, _ in arrays], [x.sum(axis=0) for x in xs])


def test_a_plan_follows_the_scalars_that_its_code_was_made_for(any_gpu):
    @tile.entry
    def scaled(total: tile.Sum, n: int):
        total.scatter_add((tile.iota(4) % 2,), tile.iota(4) * n)

    for n in (3, 3, 3, 1 << 40):
        assert scaled[2](empty(2, tile.i64), n).numpy().tolist() == [4 * n, 8 * n]


def test_a_bound_launch_starts_from_zero_each_time(anywhere):
    values, counts = asarray(np.arange(16) % 3), empty(3, tile.i8)
    launch = histogram[2].bind(counts, values)
    assert [launch().numpy().tolist() for _ in range(2)] == [[6, 5, 5]] * 2


def test_a_graph_has_a_workspace_of_its_own(anywhere):
    x = full(SHAPE, 1)
    graph = column_sums[GRID].lazy(empty(20), x).graph()
    for value in (2, 3):
        x[...] = value
        assert (graph.launch().numpy() == 24 * value).all()


def test_launches_on_two_streams_share_no_workspace(any_gpu):
    streams, totals = [tile.Stream(), tile.Stream()], []
    for value in range(6):
        with streams[value % 2]:
            x = copy_slowly(empty(480), full(480, value)).reshape(SHAPE)
            totals.append(column_sums[GRID](empty(20), x))
    assert [set(total.numpy()) for total in reversed(totals)] == [
        {24 * n} for n in range(5, -1, -1)
    ]


@pytest.mark.parametrize("has_pools", [True, False])
def test_a_workspace_is_taken_for_each_launch_and_given_back(fake, has_pools):
    fake.attributes["SUPPORTED"] = has_pools
    total, x = empty(20), full(SHAPE, 1)
    before = set(fake.buffers)
    for _ in range(3):
        column_sums[GRID](total, x)
    assert len(set(fake.buffers) - before) == 3
    driver.context(0).synchronize()
    assert set(fake.buffers) == before and (total.numpy() == 24).all()


def test_a_launch_with_no_room_for_its_workspace_writes_nothing(fake):
    @tile.entry
    def kernel(total: tile.Sum, places: tile.Tensor):
        total[places[tile.block_id(0)]].add(1)

    total = full(1 << 20, 7)
    with pytest.raises(MemoryError, match="no room"):
        kernel[32](total, full(32, 0, tile.i32))
    assert (total.numpy() == 7).all()


def test_a_block_prints_once(device, capsys):
    @tile.entry
    def kernel(total: tile.Sum):
        print("block", tile.block_id(0))
        total.add(tile.block_id(0))

    assert kernel[3](poison(())) == 3
    assert sorted(capsys.readouterr().out.splitlines()) == ["block 0", "block 1", "block 2"]


def test_pytorch_captures_a_launch(torch):
    x, total = torch.ones(SHAPE, device="cuda"), torch.empty(20, device="cuda")
    column_sums[GRID](total, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(2):
            column_sums[GRID](total, x)
    for value in (2, 3):
        x.fill_(value)
        graph.replay()
        assert total.tolist() == [24 * value] * 20


def test_it_is_an_operator(cpu):
    torch = pytest.importorskip("torch")
    op = tile.torch_op(column_sums, "test_sums::column_sums")

    def doubled(x):
        return 2 * op[GRID](torch.empty(20), x)

    x = torch.from_numpy(whole(SHAPE))
    compiled = torch.compile(doubled, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), 2 * x.sum(0))
