"""Source, IR and PTX for sm_89, in snapshots/library/. `--snapshot-update` rewrites them."""

import inspect

import pytest
from support import ROOT, catalogue
from support.library_catalogue import CASES, compiled

import tiledsl as tile
from tiledsl import kernels as K
from tiledsl.codegen.targets import find_target
from tiledsl.codegen.toolchain import to_ptx


def own_ptx(variant):
    """With libdevice called and not inlined: its code is NVIDIA's, and differs by release."""
    return to_ptx(variant.llvm.replace("@__nv_", "@libdevice_"), find_target(variant.target))


@pytest.mark.parametrize("name", CASES)
def test_source_ir_and_ptx(name, stored):
    ptx = own_ptx(compiled(name))
    assert f".entry {name}(" in ptx
    assert compiled(name).source == stored(f"library/{name}", "source")
    assert compiled(name).ir == stored(f"library/{name}", "ir")
    assert ptx == stored(f"library/{name}", "ptx")


def test_every_kernel_has_snapshots_and_every_snapshot_a_kernel():
    modules = filter(inspect.ismodule, (getattr(K, name) for name in K.__all__))
    kernels = [k for module in modules for k in vars(module).values() if isinstance(k, tile.Kernel)]
    cases = *CASES.values(), *catalogue.CASES.values()
    assert {k.__wrapped__ for k in kernels} <= {kernel.__wrapped__ for kernel, *_ in cases}
    assert {path.stem for path in (ROOT / "snapshots/library").iterdir()} == set(CASES)
