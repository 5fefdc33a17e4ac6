"""A plan runs as machine code, so nothing that a caller does may crash it, or leak."""

import gc
import os
import random
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from support import host
from support.deployment import output_of
from support.host import PIECE, counting_long_launches, in_four_threads
from support.sums import anew

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.runtime import plans
from tiledsl.runtime.programs import machine

torch = pytest.importorskip("torch")
LENGTH = 100


@pytest.fixture
def copy(log, backend):
    """It has a plan for tensors of f32."""
    kernel = anew(host.copy)
    for _ in range(2):
        kernel(out(), torch.ones(LENGTH))
    with counting_long_launches() as long:
        kernel(out(), torch.ones(LENGTH))
    assert not long.called
    log.launches.clear()
    return kernel


def out(length=LENGTH):
    return tile.partition(torch.zeros(length), PIECE)


def freed(start):
    tensor = torch.ones(start + LENGTH)
    view = tensor[start:]
    tensor.untyped_storage().resize_(0)
    return view


class Liar(torch.Tensor):
    def data_ptr(self):
        return 0


BAD_INPUTS = {
    "None": lambda: None,
    "a number": lambda: 1 << 70,
    "a class": lambda: torch.Tensor,
    "a list": lambda: [torch.ones(LENGTH)],
    "a partition": out,
    "a spec": lambda: tile.spec(LENGTH, tile.f32),
    "freed": lambda: freed(0),
    "a view of what is freed": lambda: freed(4096),
    "negated": lambda: torch._neg_view(torch.ones(LENGTH)),
    "sparse": lambda: torch.ones(LENGTH).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(LENGTH)]),
    "meta": lambda: torch.ones(LENGTH, device="meta"),
    "complex": lambda: torch.ones(LENGTH, dtype=torch.complex64),
    "a subclass": lambda: torch.ones(LENGTH).as_subclass(Liar),
    "longer": lambda: torch.ones(LENGTH + 4),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", BAD_INPUTS)
def test_a_bad_input_is_named_and_nothing_is_launched(copy, log, name):
    with pytest.raises(tile.LaunchError, match="`x`"):
        copy(out(), BAD_INPUTS[name]())
    assert not log.launches


def test_a_bad_partition_is_refused(copy, log):
    z, kind = torch.zeros(LENGTH), type(out())
    for bad in z, (z, PIECE), kind(None, PIECE), kind(z, (64, 1)), kind(z, ()), kind(z, None):
        with pytest.raises(tile.LaunchError, match="`out`"):
            copy(bad, torch.ones(LENGTH))
    assert not log.launches


def test_any_objects_at_all_are_declined(copy):
    draw, plan = random.Random(0), copy._plans.first
    parts = [None, 0, -1, 1 << 64, 1.5, "x", b"", (), [], {}, object(), type, np.ones(3), PIECE]

    def anything(depth):
        if not depth or draw.random() < 0.3:
            return draw.choice(parts)
        items = [anything(depth - 1) for _ in range(draw.randrange(4))]
        return tuple.__new__(draw.choice([tuple, type(out())]), items)

    assert all(plan(None, None, anything(3)) is plans.DECLINED for _ in range(5000))


def test_a_narrow_dtype_that_dlpack_takes_for_another_is_refused(log, backend):
    kernel = anew(host.copy)
    for _ in range(3):
        kernel(out(), torch.ones(LENGTH, dtype=torch.uint8))
    with pytest.raises(tile.LaunchError, match="has dtype"):
        kernel(out(), torch.empty(LENGTH, dtype=torch.uint4))


def test_a_tensor_that_is_given_other_memory_is_followed(copy, log):
    z, x = out(), torch.nn.Parameter(torch.ones(LENGTH))
    launch = copy.bind(z, x)
    for _ in range(3):
        x.data = torch.ones(LENGTH)
        assert launch() is z.array and x.data_ptr() in log.launches[-1][1]


def test_a_bound_launch_keeps_its_sizes_and_its_target(copy, log, monkeypatch):
    z, x = out(), torch.ones(LENGTH)
    (launch := copy.bind(z, x))()
    with monkeypatch.context() as patch:
        patch.setenv("TILEDSL_TARGET", "sm_80")
        launch()
    z.array.resize_(LENGTH - 8), x.resize_(LENGTH - 8)
    assert launch() is z.array and log.launches == log.launches[:1] * 3


def test_autograd_hears_of_what_is_written_and_of_nothing_else(copy):
    z, x = out(), torch.ones(LENGTH)
    copy(z, x)
    assert (z.array._version, x._version) == (1, 0)
    with torch.inference_mode():
        z = out()
        assert copy(z, x) is z.array


def test_a_launch_goes_to_the_current_stream_or_the_chosen_one(copy, log):
    log.torch_stream = 5000
    for _ in range(3):
        copy(out(), torch.ones(LENGTH))
        copy.options(stream=6000)(out(), torch.ones(LENGTH))
        with tile.Stream(7000):
            copy(out(), torch.ones(LENGTH))
    assert [head[-2] for head, _ in log.launches] == [5000, 6000, 7000] * 3


def test_a_capture_keeps_the_code(copy, log):
    log.torch_stream, log.fake.captures[5000] = 5000, []
    copy(out(), torch.ones(LENGTH))
    assert len(tile.runtime.queues.commands.captured) == len(log.launches) == 1
    log.fake.captures.clear()


def test_a_launch_that_fails_is_reported_and_not_repeated(copy, log):
    def fail(*_):
        raise sys.modules[type(log.fake).__module__].Failure(log.fake.CUresult(701))

    log.fake.LaunchKernelEx, before = fail, log.fake.calls["cuLaunchKernelEx"]
    with pytest.raises(tile.DeviceError, match=r"launching `copy` failed.*OUT_OF_RESOURCES"):
        copy(out(), torch.ones(LENGTH))
    assert log.fake.calls["cuLaunchKernelEx"] == before + 1


def test_an_exception_inside_a_plan_reaches_the_caller(copy, log, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(type(log), "torch_stream", property(interrupt), raising=False)
    with pytest.raises(KeyboardInterrupt):
        copy(out(), torch.ones(LENGTH))
    assert not log.launches


def test_reference_counts_stay_as_they_were(copy, log):
    z, x, bad = out(), torch.ones(LENGTH), torch.ones(LENGTH).to_sparse()
    watched = z, z.array, z.piece, x, bad, plans.DECLINED

    def counts(rounds):
        for _ in range(rounds):
            copy(z, x), K.add(x, x), K.scale(x, 2.5, out=z.array), K.sum(x)
            assert copy._plans.first(None, None, (z, bad)) is plans.DECLINED
        gc.collect()
        return list(map(sys.getrefcount, watched))

    assert counts(3) == counts(200)
    result = weakref.ref(K.add(x, x))
    assert result() is None


def test_making_a_plan_keeps_no_array_alive(log, backend):
    kernel = anew(host.copy)
    gc.disable()
    try:
        for _ in range(3):
            x = torch.ones(LENGTH)
            kernel(out(), x), K.add(x, x)
            reference = weakref.ref(x)
            del x
            assert reference() is None
    finally:
        gc.enable()


def test_threads_launch_and_make_plans_at_once(log, backend):
    kernel, wanted = anew(host.increment), []

    def work(number):
        for length in range(1 + number, 400, 4):
            z = out(length)
            kernel(z, float(length))
            wanted.append((z.array.data_ptr(), length, np.float64(length).view(np.int64)))

    in_four_threads(work)
    launched = [(words[0], words[1], words[3]) for _, words in log.launches]
    assert len(wanted) == 399 and sorted(launched) == sorted(wanted)


def test_another_context_is_put_back(copy, log):
    log.fake.CtxSetCurrent(77)
    copy(out(), torch.ones(LENGTH))
    assert len(log.launches) == 1 and log.fake.CtxGetCurrent() == 77


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_is_told_that_cuda_is_gone(copy, log):
    z, x = out(), torch.ones(LENGTH)
    if not (child := os.fork()):
        log.fake.CtxSetCurrent(0)  # As the real driver has it.
        try:
            copy(z, x)
        except tile.DeviceError as error:
            os._exit("does not survive a fork" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_memory_stays_flat_at_random_sizes(copy, log):
    draw, (z, x) = random.Random(0), torch.zeros(2, 1 << 16)

    def memory_after(launches):
        for _ in range(launches):
            n = draw.randrange(65, 1 << 16)
            copy(tile.partition(z[:n], PIECE), x[:n])
            log.launches.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(1000)
    tracemalloc.start()
    try:
        before, after = memory_after(200), memory_after(3000)
    finally:
        tracemalloc.stop()
    assert after - before < 8 * 3000 and len(copy._plans._known) <= 4


def test_calls_that_never_repeat_get_few_plans(log, monkeypatch):
    @tile.entry
    def fill(out: tile.Out, scale: float):
        assert scale * scale > 0
        out.store(scale)

    made = []
    monkeypatch.setattr(plans, "MOST_PLANS", 4)
    monkeypatch.setattr(plans, "make_plan", lambda *_: made.append(1) or plans._decline)
    fill._plans.clear()
    for n in range(1, 10 * plans.MISSES_FOR_A_PLAN):
        fill(out(), float(n))
    assert len(made) <= 14


def test_the_routines_come_from_the_cache_with_no_llvm(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(machine, "images", {})
    if not machine.image(may_compile=True):
        pytest.skip("needs a host that plans can run on natively")
    script = """if True:
        import sys
        from tiledsl.runtime.programs import machine
        print(machine.current() is not None, "llvmlite" in sys.modules)"""
    assert output_of("-c", script) == ["True", "False"]
    assert output_of("-c", script, TILEDSL_CACHE="off") == ["False", "False"]
    x = tile.spec(64, tile.f32)
    tile.export(path := tmp_path / "copy.tiledsl", host.copy.compile(x.partition(PIECE), x))
    loading = f"import tiledsl; tiledsl.load_exported({str(path)!r})\n"
    assert output_of("-c", loading + script, TILEDSL_CACHE="off") == ["True", "False"]
