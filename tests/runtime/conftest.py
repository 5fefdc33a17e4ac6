"""The host's tests run on a fake driver too, so that CI takes the paths that a GPU takes."""

import functools
import gc
import weakref

import pytest
from support.launch_log import LaunchLog

from tiledsl.runtime import devices, driver
from tiledsl.runtime.arrays import memory
from tiledsl.runtime.compile.compiled import Compiled
from tiledsl.runtime.plans import Plans
from tiledsl.runtime.programs import machine
from tiledsl.runtime.queues import commands


def _gone():
    raise driver.DeviceError("the fake driver's test has ended")


@pytest.fixture
def fake(monkeypatch):
    """The `cuda` device, with two GPUs, on a `FakeDriver`."""
    module = pytest.importorskip("support.fake_driver")
    fake_driver, elf = module.FakeDriver(), module.ELF
    monkeypatch.setenv("TILEDSL_DEVICE", "cuda")
    monkeypatch.setenv("TILEDSL_TARGET", "")
    monkeypatch.setattr(driver, "api", lambda: fake_driver)
    monkeypatch.setattr(driver, "version", lambda: fake_driver.version)
    monkeypatch.setattr(driver, "native", functools.cache(driver.native.__wrapped__))
    monkeypatch.setattr(devices, "named", functools.cache(devices.named.__wrapped__))
    monkeypatch.setattr(driver, "contexts", {})
    monkeypatch.setattr(commands, "captured", {})
    monkeypatch.setattr(memory, "_LOANS", type(memory._LOANS)())
    monkeypatch.setattr(Compiled, "cubin", property(lambda compiled: elf + compiled.ptx.encode()))
    for name in ("arrays.memory", "lazy"):  # The streams of PyTorch and CuPy are real.
        monkeypatch.setattr(f"tiledsl.runtime.{name}.current_streams", lambda _: [])
    monkeypatch.setattr(commands, "torch_current_stream", lambda _: 0)
    used, learn = weakref.WeakSet(), Plans.learn
    monkeypatch.setattr(Plans, "learn", lambda plans, *call: used.add(plans) or learn(plans, *call))
    yield fake_driver
    for plans in used:  # They call this driver's functions by their addresses.
        plans.clear()
    commands.captured.clear()
    gc.collect()
    memory._LOANS.clear()
    for context in driver.contexts.values():
        context.make_current = _gone  # What outlives the test must not reach the real driver.


@pytest.fixture
def log(fake, monkeypatch):
    return LaunchLog(fake, monkeypatch)


@pytest.fixture(params=["natively", "in Python"])
def backend(request, monkeypatch):
    if request.param == "in Python":
        monkeypatch.setattr(machine, "current", lambda: None)
    elif not machine.image(may_compile=True):
        pytest.skip("needs a host that plans can run on natively")
    return request.param


@pytest.fixture(params=["fake", "gpu"])
def any_gpu(request):
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture(params=["cpu", "sim", "fake", "gpu"])
def anywhere(request, monkeypatch):
    if request.param == "sim":
        monkeypatch.setenv("TILEDSL_DEVICE", "sim")
    else:
        request.getfixturevalue(request.param)
    return request.param
