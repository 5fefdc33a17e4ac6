"""Every numeric test takes the plugin's `device` fixture, and so runs on each device in turn."""

import gc
import os
import tempfile

import pytest
from support import ROOT

from tiledsl.runtime import driver
from tiledsl.testing.snapshots import IRSnapshot, PTXSnapshot, SourceSnapshot

pytest_plugins = ["tiledsl.testing.plugin"]


def pytest_configure(config):
    """One new cache for the run, which its workers and child processes inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="tiledsl-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["TILEDSL_CACHE"] = folder.name


@pytest.fixture(autouse=True)
def frozen_heap():
    """Walking all that earlier tests have cached takes seconds.

    Nor may a fake driver be asked to release what is the real one's.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_target(monkeypatch):
    """A run's TILEDSL_TARGET is for the `device` fixture. Other tests name their own."""
    monkeypatch.delenv("TILEDSL_TARGET", raising=False)


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture
def compiling(monkeypatch):
    """The GPU if there is one, and otherwise the simulator."""
    name = "sim" if driver.why_no_gpu() else "cuda"
    monkeypatch.setenv("TILEDSL_DEVICE", name)
    monkeypatch.setenv("TILEDSL_TARGET", "")
    return name


class InSnapshotsFolder:
    folder = ""

    @classmethod
    def dirname(cls, *, test_location):
        return str(ROOT / "snapshots" / cls.folder)

    @classmethod
    def get_snapshot_name(cls, *, test_location, index=0):
        return index


@pytest.fixture
def stored(snapshot):
    """`stored("a/b", "ir")` equals the text of snapshots/a/b.ir, or a `Compiled` with that IR."""

    def file(path, extension):
        folder, _, name = path.rpartition("/")
        stage = {"ir": IRSnapshot, "ptx": PTXSnapshot}.get(extension, SourceSnapshot)
        details = {"file_extension": extension, "folder": folder}
        return snapshot(
            name=name, extension_class=type("File", (InSnapshotsFolder, stage), details)
        )

    return file


ONE_SIMULATED_TARGET = "frontend", "array_api", "autodiff", "gradients"
"""These test what comes before codegen, and a second target would take a minute of CI."""


def pytest_collection_modifyitems(items):
    def is_spare(item):
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        is_early = (
            item.path.parent.name in ONE_SIMULATED_TARGET and item.path.stem != "test_products"
        )
        return device == "sim-sm_80" and is_early and not item.get_closest_marker("devices")

    if not os.environ.get("TILEDSL_TARGET"):
        items[:] = [item for item in items if not is_spare(item)]
