"""Whatever records a launch gives the eager value, or refuses."""

import functools
import threading

import numpy as np
import pytest
from support.host import PIECE, add, counting_long_launches, increment

import tiledsl as tile
import tiledsl.kernels as K
from tiledsl.device import asarray, empty, full, zeros
from tiledsl.runtime.queues import commands

torch = pytest.importorskip("torch")
T = pytest.importorskip("tiledsl.kernels.torch")
make_fx = torch.fx.experimental.proxy_tensor.make_fx
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_make_fx(function, x, **options):
    return make_fx(lambda x: function(x), _allow_non_fake_inputs=True, **options)(x)


def compiled(function, x, backend):
    torch.compiler.reset()
    (result := torch.compile(lambda x: function(x), backend=backend))(x)
    return result


TRACERS = {
    "real": with_make_fx,
    "pre_dispatch": functools.partial(with_make_fx, pre_dispatch=True),
    "fake": functools.partial(with_make_fx, tracing_mode="fake"),
    "symbolic": functools.partial(with_make_fx, tracing_mode="symbolic"),
    "export": lambda f, x: torch.export.export(Module(f), (x,), strict=False).module(),
    "jit": lambda f, x: torch.jit.trace(lambda x: f(x), (x,), check_trace=False),
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Module(f)),
}
add_op = tile.torch_op(add, "tracers::add")


@torch.library.custom_op("tracers::by_hand", mutates_args=())
def by_hand(x: torch.Tensor) -> torch.Tensor:
    return double(x)


by_hand.register_fake(torch.empty_like)


@pytest.fixture(params=["cpu", "gpu"])
def place(request):
    return request.getfixturevalue(request.param)


def double(x, kernel=add):
    return kernel(tile.partition(torch.empty_like(x), PIECE), x, x)


def plain_ways(place):
    """Functions that double a tensor. Each has run, so on a GPU its launch is a repeat."""
    given, out = torch.zeros(8, device=place), torch.zeros(8, device=place)
    lent, lent_out = zeros(8), zeros(8)
    borrowed = torch.from_dlpack(lent), torch.from_dlpack(lent_out)
    arguments, tuned = (
        (tile.partition(out, PIECE), given, given),
        tile.autotune(add, {"z": [PIECE]}),
    )

    def through(launch, tensors=(given, out)):
        def run(x):
            if not isinstance(x, torch.fx.Proxy):
                tensors[0].copy_(x)
            launch()
            return tensors[1] + 0

        return run

    def copy_twice():
        lent_out[...] = add(empty(8).partition(PIECE), lent, lent)

    ways = {
        "plain": double,
        "library": lambda x: K.add(x, x),
        "tuned": through(lambda: tuned(out, given, given)),
        "bound": through(add.bind(*arguments)),
        "lazy": through(lambda: add.lazy(*arguments).sync()),
        "graph": through(add.lazy(*arguments).graph().launch),
        "lent": through(copy_twice, borrowed),
    }
    for way in ways.values():
        way(torch.zeros(8, device=place))
    return ways


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_refuses_every_plain_launch(place, tracer):
    for way in plain_ways(place).values():
        with pytest.raises(tile.LaunchError, match=r"tile\.torch_op|not Proxy"):
            TRACERS[tracer](way, torch.zeros(8, device=place))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_torch_compile_runs_every_plain_launch(place):
    backend = "eager" if place == "cpu" else "inductor"
    for name, way in plain_ways(place).items():
        run = compiled(way, torch.zeros(8, device=place), backend)
        assert run(torch.full((8,), 21.0, device=place)).tolist() == [42] * 8, name


@pytest.mark.parametrize("tracer", [name for name in TRACERS if name != "symbolic_trace"])
def test_a_tracer_records_operators(place, tracer):
    def model(x):
        return torch.stack([double(x, add_op), T.add(x, x), by_hand(x)])

    traced = TRACERS[tracer](model, torch.zeros(8, device=place))
    assert traced(torch.full((8,), 21.0, device=place)).tolist() == [[42] * 8] * 3


def test_a_tracer_refuses_other_ways_to_a_tensors_memory(cpu):
    @tile.entry
    def poke(pointer: tile.Pointer[tile.f32]):
        tile.view(pointer, (1,))[0] = 1

    lent, own = zeros(8), zeros(8)
    tensor = torch.from_dlpack(lent)
    for way in (
        asarray,
        lambda x: own.__setitem__(..., x),
        lambda x: lent.__setitem__(..., 1),
        lambda x: add(own.partition(PIECE), x.numpy()[:], own),
        lambda x: poke[1](tensor.data_ptr()),
    ):
        with pytest.raises(tile.LaunchError, match="is tracing"):
            with_make_fx(way, torch.ones(8))
    assert not tensor.any() and not own.numpy().any()


def test_a_tracer_refuses_a_repeated_launch(any_gpu):
    lent = zeros(8)
    assert lent.ptr
    for launch in (lambda: increment(lent.partition(PIECE)), increment.bind(lent.partition(PIECE))):
        with counting_long_launches() as long:
            launch(), launch(), launch()
        assert long.call_count <= 2
        for tracer in ("real", "jit"):
            with pytest.raises(tile.LaunchError, match="the launch of `increment`"):
                TRACERS[tracer](lambda x, launch=launch: (launch(), x)[1], torch.zeros(1))
    assert (lent.numpy() == 6).all()


@pytest.mark.parametrize("tracer", ["real", "jit", "symbolic_trace"])
def test_work_that_pytorch_cannot_see_runs_while_it_traces(cpu, tracer):
    def model(x):
        thread = threading.Thread(target=lambda: results.append(double(ones).sum().item()))
        thread.start(), thread.join()
        on_host = increment(tile.partition(np.ones(1, np.float32), PIECE))
        return x * float(increment(asarray(on_host).partition(PIECE)).numpy()[0])

    ones, results = torch.ones(8), []
    assert TRACERS[tracer](model, torch.zeros(1))(torch.tensor([14.0])) == 42 and results == [16]


def test_a_mode_that_only_watches_lets_launches_run(place):
    from torch.utils.flop_counter import FlopCounterMode

    ways = plain_ways(place)
    with FlopCounterMode(display=False):
        for name, way in ways.items():
            assert way(torch.full((8,), 21.0, device=place)).tolist() == [42] * 8, name


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_tensors_with_no_memory_are_refused(place):
    def under_fake_mode(x):
        with torch._subclasses.FakeTensorMode() as mode:
            double(mode.from_tensor(x))

    x = torch.ones(8, device=place)
    double(x)
    for transformed in (
        under_fake_mode,
        lambda x: torch.vmap(double)(x[None]),
        lambda x: torch.func.jvp(double, (x,), (x,)),
        torch.func.grad(lambda x: double(x).sum()),
        torch.func.functionalize(double),
    ):
        with pytest.raises(tile.LaunchError, match="has no memory"):
            transformed(x)


@tile.entry
def rework(out: tile.Out, x: tile.Tensor, how: tile.Const[str]):
    if how == "first":
        out.store(x.load_like(out) - x[0])
    elif how == "late":
        out.store(-1)
        out.store(out.load() + x.load_like(out))
    elif how == "again":
        for _ in range(x.shape[0]):
            out.store(x.load_like(out) - 1)
    else:
        out.store(x.load_like(out) - 1)


rework_op = tile.torch_op(rework, "tracers::rework")


@pytest.mark.parametrize("how", ["first", "late", "again", "simply"])
def test_an_op_reads_its_inputs_as_they_were(place, how, monkeypatch):
    """This is the call that Inductor makes of one with `x.clone()`."""
    clone, copies = torch.Tensor.clone, []
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: copies.append(x) or clone(x))
    for _ in range(2 * (how != "first")):  # Its plan must not serve the op.
        x = torch.zeros(8, device=place)
        rework(tile.partition(x, (4,)), x, how)
    for _ in range(2):
        x = torch.arange(8.0, device=place) + 1
        assert rework_op(tile.partition(x, (4,)), x, how).tolist() == list(range(8))
    assert len(copies) == (0 if how == "simply" else 2)


def test_an_op_copies_an_input_that_overlaps_but_never_an_output(place):
    @tile.entry
    def both(a: tile.Out, b: tile.Out):
        a.store(1), b.store(2)

    x = torch.arange(9.0, device=place)
    assert rework_op(tile.partition(x[1:], (4,)), x[:-1], "simply").tolist() == list(range(-1, 7))
    with pytest.raises(tile.LaunchError, match="shares memory"):
        tile.torch_op(both, f"tracers::both_{place}")(*[tile.partition(x, PIECE)] * 2)


@pytest.mark.parametrize("how", ["first", "late"])
@pytest.mark.parametrize("copied", [torch.clone, lambda x: x], ids=["copy", "itself"])
def test_a_compiled_op_gives_the_eager_value_for_one_tensor_twice(place, how, copied):
    def step(x):
        rework_op(tile.partition(x, (4,)), copied(x), how)

    backend = "aot_eager" if place == "cpu" else "inductor"  # There, it needs a C++ compiler.
    run = compiled(step, torch.zeros(8, device=place), backend)
    run(x := torch.arange(8.0, device=place) + 1)
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_graph_refuses_conversions_that_copy(place, mode):
    with mode():
        x = torch.zeros(2, 4, device=place)
        for change in (
            lambda: x.half()[0],
            lambda: x.T.contiguous()[0],
            lambda: x.T.reshape(-1),
            lambda: x.T.flatten(),
            lambda: x[0] if x[0, 0] else x[1],
        ):
            with pytest.raises(tile.LaunchError, match="cannot record PyTorch's"):
                tile.lazy(lambda change=change: double(change())).graph()
        graph = tile.lazy(lambda: double(x.float().contiguous().reshape(-1).chunk(2)[1])).graph()
        x.fill_(21)
        assert graph.launch().tolist() == [42] * 4


def test_a_graph_reads_a_literal_tensor_but_does_not_write_one(place):
    literal = functools.partial(torch.tensor, [21.0], device=place)
    assert tile.lazy(lambda: double(literal())).graph().launch().item() == 42
    with pytest.raises(tile.LaunchError, match=r"cannot write what `torch\.tensor` made"):
        tile.lazy(lambda: increment(tile.partition(literal()[:], PIECE))).graph()


def work_on_arrays_alone(array):
    total = increment(asarray([1.0] * 8).partition(PIECE))
    add(array.partition(PIECE), array, total)
    assert increment(tile.partition(np.ones(1, np.float32), PIECE)) == 2


def test_work_on_arrays_alone_joins_pytorchs_capture(fake, monkeypatch):
    work_on_arrays_alone(array := full(8, 1))
    stream = tile.Stream().handle
    with monkeypatch.context() as patch:
        patch.setattr(commands, "torch_current_stream", lambda _: stream)
        fake.StreamBeginCapture(stream, 0)
        work_on_arrays_alone(array)
        graph = fake.StreamEndCapture(stream)
    assert (array.numpy() == 3).all()
    fake.GraphLaunch(graph, stream), fake.GraphLaunch(graph, stream)
    assert (array.numpy() == 7).all()


def test_torch_cuda_graph_captures_every_launch(gpu):
    x, array = torch.zeros(8, device="cuda"), full(8, 1)
    ways = plain_ways("cuda") | {"op": lambda x: double(x, add_op), "T": lambda x: T.add(x, x)}
    work_on_arrays_alone(array)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = {name: way(x) for name, way in ways.items()}
        work_on_arrays_alone(array)
    x.fill_(21)
    graph.replay(), graph.replay()
    assert {name: out.tolist() for name, out in results.items()} == dict.fromkeys(ways, [42] * 8)
    assert (array.numpy() == 7).all()
