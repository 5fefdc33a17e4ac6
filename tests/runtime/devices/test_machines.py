"""Drivers, cards and systems that CI does not have, through the fake driver."""

import functools
import re

import numpy as np
import pytest
from support import ROOT, assert_equal, run_python, whole
from support.host import PIECE, add

import tiledsl as tile
from tiledsl.device import asarray, empty, ones
from tiledsl.runtime import devices, driver, notices, settings


@pytest.fixture(autouse=True)
def new_notices():
    notices.say_once.cache_clear()


def doubles(kernel=add):
    x = ones(100)
    return (kernel(empty(100).partition(PIECE), x, x).numpy() == 2).all()


def exported(folder, target):
    x = tile.spec(100, tile.f32)
    tile.export(folder / "add.tiledsl", add.compile(x.partition(PIECE), x, x, target=target))
    return tile.load_exported(folder / "add.tiledsl")["add"]


@tile.entry(stages=8)
def gemm(z: tile.Out, x: tile.Tensor, y: tile.Tensor):
    xs, ys = x.partition((64, 64)), y.partition((64, 64))
    acc = tile.zeros((64, 64), tile.f32)
    for k in range(xs.count[1]):
        acc = tile.mma(xs.load((0, k)), ys.load((k, 0)), acc)
    z.store(acc)


def shared_kib_of_a_product():
    x, y = whole((64, 128), tile.f16), whole((128, 64), tile.f16, seed=1)
    arguments = empty((64, 64)).partition((64, 64)), asarray(x), asarray(y)
    assert_equal(gemm(*arguments).numpy(), x.astype(np.float32) @ y)
    (compiled,) = devices.device_for(()).modules
    return compiled._launch_info.shared_bytes / 1024


@pytest.mark.parametrize("version", [11040, 11080])
@pytest.mark.parametrize("bindings", ["fail", "work"])
def test_an_old_driver_is_called_old(fake, monkeypatch, capsys, version, bindings):
    fake.version = version
    if bindings == "work":  # As those of cuda-python 12.6 do.
        fake.cuInit, fake.cuDeviceGetCount = map(fake.calling, ("cuInit", "cuDeviceGetCount"))
    message = rf"too old \(it has CUDA 11\.{version % 100 // 10}, and tiledsl needs driver 525 "
    with pytest.raises(tile.DeviceError, match=message):
        ones(1)
    monkeypatch.delenv("TILEDSL_DEVICE")
    detect = functools.cache(settings._detected_device.__wrapped__)
    monkeypatch.setattr(settings, "_detected_device", detect)
    assert doubles() and re.search(f"{message}.*`cpu` device", capsys.readouterr().err)


def test_a_missing_driver_is_told_from_broken_bindings(fake):
    def fail(flags):
        raise RuntimeError("no libcuda")

    fake.cuInit = fail
    assert driver.why_no_gpu() == "cuda-python failed: no libcuda"
    fake.version = None
    assert driver.why_no_gpu() == "no NVIDIA driver was found"


def test_the_version_is_the_one_that_the_bindings_give(gpu):
    assert driver.version() == driver.call("cuDriverGetVersion")


def test_driver_525_launches_times_and_tunes_with_cuda_python_13(fake):
    fake.version = 12000
    start = tile.Event()
    assert shared_kib_of_a_product() and fake.calls["cuTensorMapEncodeTiled"]
    assert tile.Event().seconds_since(start) > 0
    x = ones(100)
    assert (tile.autotune(add, {"z": [(32,), (64,)]})(empty(100), x, x).numpy() == 2).all()


def test_the_fake_driver_has_every_function_that_tiledsl_calls(fake):
    """A new one needs its version looked up, in case it belongs in `BOUND_VERSIONS`."""
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tiledsl").rglob("*.py"))
    names = set(re.findall(r'(?:"|api\(\)\.)cu([A-Z]\w+)[".(]', source))
    known = set(dir(fake))
    assert len(names) > 40
    assert {name for name in names if not {name, f"cu{name}"} & known} == set()


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_refused_cubin_is_retried_as_ptx(fake, tmp_path, capsys, is_exported):
    fake.version, fake.refuses_cubins = 12020, True
    assert doubles(exported(tmp_path, "sm_90a") if is_exported else add)
    assert fake.loaded == ["ptx"]
    assert "which has CUDA 12.2, refused a cubin for sm_90a" in capsys.readouterr().err


def test_a_refused_cubin_is_an_error_without_jit(fake, tmp_path, monkeypatch):
    kernel, fake.refuses_cubins = exported(tmp_path, "sm_90a"), True
    monkeypatch.setenv("TILEDSL_JIT", "off")
    with pytest.raises(tile.CompileError, match="no machine code for this GPU"):
        doubles(kernel)


def test_ptx_that_is_too_new_blames_the_driver(fake):
    fake.become(10, 1, 227, is_tegra=True)
    fake.version = 12060
    with pytest.raises(tile.DeviceError, match=r"refused the PTX of `add`.*a newer driver"):
        doubles()


@pytest.mark.parametrize(
    ("capability", "kib", "is_tegra", "target", "image"),
    [
        ((7, 5), 64, False, "sm_75", "cubin"),
        ((8, 0), 163, False, "sm_80", "cubin"),
        ((8, 6), 99, False, "sm_86", "cubin"),
        ((8, 7), 163, True, "sm_86", "ptx"),
        ((8, 9), 99, False, "sm_89", "cubin"),
        ((10, 0), 227, False, "sm_100", "cubin"),
        ((10, 1), 227, True, "sm_100", "ptx"),
        ((10, 3), 227, False, "sm_100", "cubin"),
        ((11, 0), 227, True, "sm_89", "ptx"),
        ((12, 1), 99, False, "sm_120", "cubin"),
        ((13, 0), 99, False, "sm_89", "ptx"),
    ],
)
def test_each_card_gets_code_that_it_loads(fake, capability, kib, is_tegra, target, image):
    fake.become(*capability, kib, is_tegra=is_tegra)
    assert doubles() and tile.device.target() == target
    assert fake.loaded == [image] and fake.calls["cuModuleLoadData"] == 1


@pytest.mark.parametrize(
    ("capability", "target", "runs"),
    [
        ((10, 0), "sm_100a", True),
        ((12, 0), "sm_120a", True),
        ((10, 3), "sm_100a", False),
        ((12, 0), "sm_100a", False),
        ((9, 0), "sm_120a", False),
    ],
)
def test_untried_code_is_for_its_own_card_when_asked(fake, monkeypatch, capability, target, runs):
    fake.become(*capability, 99)
    assert tile.device.target() != target
    monkeypatch.setenv("TILEDSL_TARGET", target)
    if runs:
        assert doubles() and tile.device.target() == target and fake.loaded == ["cubin"]
    else:
        with pytest.raises(tile.DeviceError, match="cannot run"):
            doubles()


@pytest.mark.parametrize(("capability", "target"), [((8, 9), "sm_80"), ((10, 3), "sm_100")])
def test_a_later_card_of_a_generation_needs_no_jit(fake, tmp_path, monkeypatch, capability, target):
    fake.become(*capability, 99)
    kernel = exported(tmp_path, target)
    monkeypatch.setenv("TILEDSL_JIT", "off")
    assert doubles(kernel) and fake.loaded == ["cubin"]


@pytest.mark.parametrize(
    ("capability", "kib", "target", "least"),
    [((8, 7), 163, "", 99), ((10, 1), 99, "", 0), ((8, 6), 99, "sm_80", 0)],
)
def test_a_kernel_is_fitted_to_the_cards_own_memory(
    fake, monkeypatch, capability, kib, target, least
):
    fake.become(*capability, kib)
    monkeypatch.setenv("TILEDSL_TARGET", target)
    assert least < shared_kib_of_a_product() <= kib


def test_what_fits_the_card_is_the_variant_that_compile_gives(fake, monkeypatch):
    fake.become(8, 6, 99)
    monkeypatch.setenv("TILEDSL_TARGET", "sm_80")
    x = tile.spec(100, tile.f32)
    assert doubles()
    assert list(devices.device_for(()).modules) == [add.compile(x.partition(PIECE), x, x)]


def test_a_newer_card_runs_the_ptx_for_a_t4(fake, monkeypatch):
    monkeypatch.setenv("TILEDSL_TARGET", "sm_75")
    assert doubles() and fake.loaded == ["ptx"]


@pytest.mark.parametrize("target", ["", "sm_75"])
def test_an_older_card_is_sent_to_the_cpu(fake, monkeypatch, target):
    fake.become(7, 0, 96)
    monkeypatch.setenv("TILEDSL_TARGET", target)
    with pytest.raises(tile.DeviceError, match=r"7\.0, and tiledsl needs 7\.5.*TILEDSL_DEVICE=cpu"):
        doubles()


MACOS = """
import os, platform, sys
platform.system = lambda: "Darwin"
sys.modules["cuda"] = None
from tiledsl.cli import main
from tiledsl.codegen import toolchain
toolchain._toolkits = list

KERNEL = "tiledsl.kernels.elementwise:%s f32:8@8 f32:8 f32:8"
for command in ("check", "info", "compile " + KERNEL % "add", "compile " + KERNEL % "pow"):
    print("exit", main(command.split()), flush=True)
"""


def test_macos_passes_check_with_nothing_of_nvidias(monkeypatch):
    monkeypatch.delenv("TILEDSL_DEVICE", raising=False)
    done = run_python("-c", MACOS)
    assert re.findall(r"^exit (\d)", done.stdout, re.MULTILINE) == ["0", "0", "0", "1"], done.stderr
    assert "macOS has no CUDA" in done.stdout and "9 of 9 passed on the `cpu` device" in done.stdout
    assert "needs NVIDIA's libdevice: NVIDIA makes none for macOS" in done.stderr
    assert "pip install" not in done.stdout + done.stderr
