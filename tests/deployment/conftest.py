import pytest

from tiledsl.runtime import driver


@pytest.fixture
def compiling(monkeypatch):
    """The GPU if there is one, and otherwise the simulator."""
    name = "sim" if driver.why_no_gpu() else "cuda"
    monkeypatch.setenv("TILEDSL_DEVICE", name)
    monkeypatch.setenv("TILEDSL_TARGET", "")
    return name
