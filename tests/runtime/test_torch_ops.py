"""Kernels as PyTorch custom ops, and PyTorch inside lazy work. They run on the CPU too."""

import functools

import pytest
from support.host import PIECE, add, increment
from support.manual import FENCE, read
from support.parameter_kernels import Line, add_segment, descend, on_line

import tiledsl as tile

torch = pytest.importorskip("torch")


@tile.entry
def mixed(
    out: tile.Out,
    x: tile.Tensor,
    counts: tile.Mut | None,
    scale: float,
    function: tile.Const[object],
    shift: tile.Const[int] = 1,
    *,
    dtype: tile.Const[tile.DType] = tile.f32,
):
    rows, source = out.partition((1, 8)), x.view_like(out).partition((1, 8))
    for j in range(rows.count[1]):
        rows.store((0, j), function(source.load((0, j)).astype(dtype)) * scale + shift)
    if counts is not None:
        counts[tile.block_id(0)] = counts[tile.block_id(0)] + 1


@tile.entry
def number(out: tile.Mut, start: int):
    out[tile.block_id(0)] = start + tile.block_id(0)


mixed_op = tile.torch_op(mixed, "tests::mixed", function=tile.abs)
number_op = tile.torch_op(number, "tests::number")


@pytest.fixture(params=["cpu", "gpu"])
def place(request):
    return request.getfixturevalue(request.param)


def test_the_schema_says_what_is_written():
    assert str(mixed_op.op._schema) == (
        "tests::mixed(Tensor(a0!) out, int[] out__piece, Tensor x, Tensor(a2!)? counts,"
        " float scale, int shift, SymInt[]? launch__grid, Tensor? launch__offsets=None,"
        " Tensor? scale__array=None) -> ()"
    )


def test_an_op_is_called_as_its_kernel_is(place):
    x, counts = torch.randn(3, 10, device=place), torch.zeros(3, device=place)
    out = torch.empty_like(x)
    assert mixed_op(tile.partition(out, (1, None)), x, counts, 2.0, shift=3) is out
    assert torch.equal(out, 2 * x.abs() + 3) and counts.tolist() == [1, 1, 1]
    assert number_op[2](counts, 5) is None and counts.tolist() == [5, 6, 1]


def test_an_op_passes_opcheck_and_compiles_whole(place):
    def model(x):
        counts = x.new_empty(x.shape[0])
        number_op[x.shape[0]](counts, x.shape[1])
        return mixed_op(tile.partition(torch.empty_like(x), (1, None)), x + 1, counts, 2.0), counts

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ((3, 10), (4, 5)):
        x = torch.randn(shape, device=place)
        out, counts = compiled(x)
        assert torch.equal(out, 2 * (x + 1).abs() + 1)
        assert counts.tolist() == [shape[1] + row + 1 for row in range(shape[0])]
    torch.library.opcheck(mixed_op.op, (out, [1, 0], x, counts, 2.0, 1, None))


def test_a_plain_launch_breaks_the_compiled_graph_and_still_runs(place):
    @torch.compile(backend="eager")
    def model(x):
        return add(tile.partition(torch.empty_like(x), PIECE), x + 1, x) * 2

    for _ in range(2):
        x = torch.randn(10, device=place)
        assert torch.equal(model(x), (x + 1 + x) * 2)


def test_tuned_and_bound_launches_break_the_compiled_graph_too(place):
    tuned, count = tile.autotune(add, {"z": [PIECE]}), torch.zeros(10, device=place)
    step = increment.bind(tile.partition(count, PIECE))

    @torch.compile(backend="eager")
    def model(x):
        step()
        return tuned(torch.empty_like(x), x + 1, count) * 2

    for steps in (1, 2, 3):
        x = torch.randn(10, device=place)
        assert torch.equal(model(x), (x + 1 + steps) * 2)


def test_the_example_in_the_manual(place, monkeypatch):
    @tile.entry
    def scale(out: tile.Out, x: tile.Tensor, factor: float = 2.0):
        out.store(x.load_like(out) * factor)

    if place == "cpu":  # There, Inductor needs a C++ compiler.
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    (block,) = (each[2] for each in FENCE.finditer(read("docs/host.md")) if each[1] == "py")
    exec(block, names := {"scale": scale, "tile": tile, "torch": torch})
    x = torch.randn(2000, device=place)
    assert torch.equal(names["model"](x), 3 * x.relu())


def test_mistakes_are_named(cpu):
    x = torch.zeros(3, 10)
    for mistake, message in [
        (lambda: tile.torch_op(mixed, "mixed"), "`namespace::name`"),
        (lambda: tile.torch_op(print, "tests::other"), r"takes a tile\.Kernel"),
        (lambda: tile.torch_op(mixed, "tests::other"), "cannot pass `function`"),
        (lambda: tile.torch_op(add, "tests::other", x=1), r"no tile\.Const parameter `x`"),
        (lambda: mixed_op(x, x, None, 2.0), r"`out` is a tile\.Out"),
        (lambda: number_op[1](x), r"takes the arguments \(out, start\)"),
        (lambda: mixed_op(tile.partition(x, (1,)), x, None, 2.0), "pieces of shape"),
    ]:
        with pytest.raises(tile.LaunchError, match=message):
            mistake()


def test_a_graph_holds_tensors_and_refuses_their_arithmetic(place):
    x = torch.ones(2, 5, device=place)
    out = tile.lazy(lambda: x.new_empty(10)).partition(PIECE)
    graph = add.lazy(out, tile.lazy(x.view, -1), x[0, 0]).graph()
    version = graph.result._version
    x.fill_(2)
    assert graph.launch().tolist() == [4] * 10 and graph.result._version > version
    with pytest.raises(tile.LaunchError, match="cannot record PyTorch's `mul`"):
        increment.lazy(tile.partition(x[0], PIECE)).then(lambda z: z * 2).graph()
    assert (x == 2).all()


line_op = tile.torch_op(on_line, "tests::on_line")
descend_op = tile.torch_op(descend, "tests::descend")
segment_op = tile.torch_op(add_segment, "tests::add_segment")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tuples_lists_offsets_and_scalars_on_the_device(place, request, is_compiled):
    def step(x, slope, offsets):
        up, down, out = (torch.empty_like(x) for _ in range(3))
        line_op((tile.partition(up, (4,)), tile.partition(down, (4,))), x, Line(slope, x))
        descend_op[2]([up, down], [x, x], 1.0)
        return segment_op(tile.partition(out, (4,), offsets=offsets), up), down

    where = "cuda" if "gpu" in request.node.callspec.id else "cpu"
    x, slope, offsets = (torch.tensor(v, device=where) for v in ([1.0] * 6, 2.0, [0, 5, 6]))
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if is_compiled else step
    out, down = run(x, slope, offsets)
    assert out.tolist() == [2] * 5 + [3] and down.tolist() == [-4] * 6


def test_a_tuple_of_no_fixed_length_is_refused():
    @tile.entry
    def kernel(xs: tuple[tile.Tensor, ...]):
        pass

    with pytest.raises(tile.LaunchError, match="`xs` has none"):
        tile.torch_op(kernel, "tests::repeats")


def test_forward_mode_is_refused_and_not_given_zeros(cpu):
    def function(x):
        return mixed_op(tile.partition(torch.empty(1, 8), (1, None)), x, None, 2.0)

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(function, (torch.ones(1, 8),), (torch.ones(1, 8),))
