"""Every numeric test takes the plugin's `device` fixture, and so runs on each device in turn."""

import pytest
from support import ROOT

from tiledsl.testing.snapshots import IRSnapshot, PTXSnapshot, SourceSnapshot

pytest_plugins = ["tiledsl.testing.plugin"]


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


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
