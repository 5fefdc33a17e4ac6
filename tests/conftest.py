"""Every numeric test takes the `device` fixture, and so runs on each device in turn.

Setting TILEDSL_DEVICE, and perhaps TILEDSL_TARGET, for the test run keeps only those devices.
"""

import functools
import os

import pytest
from support import ROOT
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from tiledsl.runtime import driver

DEVICES = ["cpu", "sim-sm_90a", "sim-sm_80", "cuda", "cuda-sm_80"]
CHOSEN = os.environ.get("TILEDSL_DEVICE"), os.environ.get("TILEDSL_TARGET")
why_no_gpu = functools.cache(driver.why_no_gpu)


def is_chosen(device):
    name, _, target = device.partition("-")
    return CHOSEN[0] in (None, name) and CHOSEN[1] in (None, target or "sm_90a")


def use(device, monkeypatch):
    name, _, target = device.partition("-")
    if name == "cuda" and why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")
    monkeypatch.setenv("TILEDSL_DEVICE", name)
    monkeypatch.setenv("TILEDSL_TARGET", target)
    return name


@pytest.fixture(params=list(filter(is_chosen, DEVICES)))
def device(request, monkeypatch):
    """`cpu`, `sim` or `cuda`. On `cuda-sm_80` the GPU runs the PTX meant for an A100."""
    return use(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch):
    """For tests of what no device changes, such as errors."""
    return use("cpu", monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    return use("cuda", monkeypatch)


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


class TextFile(SingleFileSnapshotExtension):
    _write_mode = WriteMode.TEXT
    folder = ""

    @classmethod
    def dirname(cls, *, test_location):
        return str(ROOT / "snapshots" / cls.folder)

    @classmethod
    def get_snapshot_name(cls, *, test_location, index=0):
        return index


@pytest.fixture
def stored(snapshot):
    """`stored("a/b", "txt")` equals the text of snapshots/a/b.txt."""

    def file(path, extension):
        folder, _, name = path.rpartition("/")
        kind = type("File", (TextFile,), {"file_extension": extension, "folder": folder})
        return snapshot(name=name, extension_class=kind)

    return file
