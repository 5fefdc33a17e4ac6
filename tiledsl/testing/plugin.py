"""Runs a test on each device in turn. It is off until a project's conftest.py says

    pytest_plugins = ["tiledsl.testing.plugin"]

Setting TILEDSL_DEVICE, and perhaps TILEDSL_TARGET, for the test run keeps only those devices.
"""

from __future__ import annotations

import functools
import os

import pytest

from ..runtime import driver

_DEVICES = ["cpu", "sim-sm_90a", "sim-sm_80", "cuda", "cuda-sm_80"]
_why_no_gpu = functools.cache(driver.why_no_gpu)


def _chosen_devices() -> list[str]:
    name, target = os.environ.get("TILEDSL_DEVICE"), os.environ.get("TILEDSL_TARGET")
    devices = ["cpu", f"sim-{target}", f"cuda-{target}"] if target else _DEVICES
    # A misspelt name is kept, so that tests fail with tiledsl's own error and do not vanish.
    return [device for device in devices if _name(device) == name or not name] or [str(name)]


def _name(device: str) -> str:
    return device.partition("-")[0]


def _use(device: str, monkeypatch: pytest.MonkeyPatch) -> str:
    name, _, target = device.partition("-")
    if name == "cuda" and _why_no_gpu():
        pytest.skip(f"needs a GPU: {_why_no_gpu()}")
    monkeypatch.setenv("TILEDSL_DEVICE", name)
    monkeypatch.setenv("TILEDSL_TARGET", target)
    return name


@pytest.fixture(params=_chosen_devices())
def device(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """`cpu`, `sim` or `cuda`. On `cuda-sm_80` the GPU runs the PTX meant for an A100."""
    return _use(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch: pytest.MonkeyPatch) -> str:
    """For tests of what no device changes, such as errors."""
    return _use("cpu", monkeypatch)


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> str:
    """Runs kernels on the GPU, or skips the test."""
    return _use("cuda", monkeypatch)


def pytest_configure(config: pytest.Config) -> None:
    meaning = "limit the `device` fixture to these, such as 'sim' or 'cuda-sm_80'"
    config.addinivalue_line("markers", f"devices(*names): {meaning}")


def _is_wanted(item: pytest.Item) -> bool:
    if (marker := item.get_closest_marker("devices")) is None:
        return True
    known = dict.fromkeys([*map(_name, _DEVICES), *_DEVICES])
    if not marker.args or not all(name in known for name in marker.args):
        raise pytest.UsageError(f"{item.nodeid}: `devices` takes some of {', '.join(known)}")
    call = getattr(item, "callspec", None)
    if call is None or "device" not in call.params:
        raise pytest.UsageError(f"{item.nodeid}: `devices` needs the `device` fixture")
    return call.params["device"] in marker.args or _name(call.params["device"]) in marker.args


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_is_wanted, items)
