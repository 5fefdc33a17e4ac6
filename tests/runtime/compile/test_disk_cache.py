import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT
from support.deployment import LAUNCH, new_add, output_here, output_of, run_add, write_script

import tiledsl as tile
from tiledsl.codegen import toolchain
from tiledsl.runtime.compile import disk_cache

SPECS = tile.spec(64, tile.f32).partition((32,)), tile.spec(64, tile.f32)


@pytest.fixture(autouse=True)
def cache(compiling, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.glob("*/*"))


def is_cached(kernel, *arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEDSL_JIT", "off")
        try:
            return bool(kernel.compile(*arguments, **keywords).cubin)
        except tile.CompileError as error:
            assert "TILEDSL_JIT is off" in str(error)
            return False


def test_a_changed_global_gets_its_own_code_and_unchanged_code_hits(tmp_path):
    assert output_here(write_script(tmp_path, 123)) == ["125.0"]
    assert output_here(write_script(tmp_path, 124)) == ["126.0"]
    check = "assert not any('codegen.schedule' in name for name in sys.modules)"
    assert output_of(write_script(tmp_path, 123, f"{LAUNCH}\n{check}")) == ["125.0", "hit"]


def test_constants_that_python_holds_equal_get_their_own_code_across_processes(tmp_path):
    action = """
        @tile.entry
        def show(z: tile.Out, c: tile.Const[object]):
            t = tile.full((4,), c)
            z.store((1 / t.astype(tile.f32)) * (2 if t.dtype is tile.bool else t.dtype.itemsize))

        for c in (1, 1.0, True, 0.0, -0.0)[:: -1 if __name__ == "__main__" else 1]:
            print(show(tile.partition(np.ones(4, np.float32), (4,)), c)[0])
    """
    script, expected = write_script(tmp_path, action=action), ["8.0", "4.0", "2.0", "inf", "-inf"]
    assert output_here(script) == expected
    assert output_of(script) == [*expected[::-1], "hit"]


def test_eight_processes_share_one_empty_folder(compiling, tmp_path, cache):
    action = """
        import multiprocessing

        def launch(_):
            together.wait()
            return shift(tile.partition(np.ones(4, np.float32), (4,)), 2)[0]

        context = multiprocessing.get_context("fork")
        together = context.Barrier(8, timeout=60)
        with context.Pool(8) as pool:
            print(*pool.map(launch, range(8), 1))
    """
    assert output_of(write_script(tmp_path, action=action))[:-1] == ["125.0"] * 8
    assert [path.suffix for path in entries(cache)] == [".tiledsl"] * (2 + (compiling == "cuda"))


def test_a_hit_gives_every_stage():
    first = new_add().compile(*SPECS)
    assert first.cubin and is_cached(new_add(), *SPECS)
    second = new_add().compile(*SPECS)
    for stage in ("source", "ir", "ptx", "cubin", "scheduled_ir", "llvm", "_launch_info"):
        assert getattr(second, stage) == getattr(first, stage)
    assert second._compilation.assembly == first._compilation.assembly


def test_whatever_changes_the_code_misses(monkeypatch):
    assert new_add().compile(*SPECS).cubin and is_cached(new_add(), *SPECS)
    ragged = tile.spec(65, tile.f32)
    assert not is_cached(new_add(), ragged.partition((32,)), ragged)
    assert not is_cached(new_add(), SPECS[0], np.zeros(128, np.float32)[::2])
    assert not is_cached(new_add(), *SPECS, target="sm_80")
    assert not is_cached(new_add().options(precise=True), *SPECS)
    for tool in ("ptx_makers", "cubin_maker"):
        with monkeypatch.context() as patch:
            patch.setattr(toolchain, tool, lambda: "another release")
            assert not is_cached(new_add(), *SPECS)


def test_the_key_names_llvm_libdevice_and_ptxas():
    tools = str([toolchain.ptx_makers(), toolchain.cubin_maker()])
    assert "libllvmlite" in tools and "libdevice.10.bc" in tools and "ptxas" in tools


def test_a_moved_kernel_names_its_new_lines(tmp_path):
    action = """
        z = tile.spec(4, tile.f32).partition((4,))
        print(shift.options(line_info=True).compile(z, 2).ptx)
    """
    script = write_script(tmp_path, action=action)
    assert ".loc 1 9 " in " ".join(output_here(script))
    script.write_text("\n" * 100 + script.read_text())
    assert ".loc 1 109 " in " ".join(output_here(script))


def test_another_compiler_misses_and_one_edited_under_a_process_saves_nothing(tmp_path, cache):
    copy = shutil.copytree(ROOT / "tiledsl", tmp_path / "copy" / "tiledsl")
    edit = f"open({str(copy / 'codegen' / 'layouts.py')!r}, 'a').write('# edited\\n')"
    elsewhere = {"cwd": tmp_path, "PYTHONPATH": str(copy.parent)}
    script = write_script(tmp_path, action=f"if sys.argv[1:] == ['edit']: {edit}\n{LAUNCH}")
    output_here(script)
    assert output_of(script, **elsewhere)[1] == "hit"
    before = entries(cache)
    assert output_of(script, "edit", **elsewhere) == ["125.0", "compiled"]
    assert entries(cache) == before
    assert output_of(script, **elsewhere) == ["125.0", "compiled"]


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "swapped", "folder"])
def test_a_damaged_entry_is_a_miss(cache, damage, monkeypatch):
    run_add(new_add(), step=1)
    run_add(new_add(), step=2)
    whole = {path: path.read_bytes() for path in entries(cache)}
    others = [*whole.values()][1:] + [*whole.values()][:1]
    for (path, data), other in zip(whole.items(), others):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.unlink()
        if damage == "folder":
            path.mkdir()
        else:
            kinds = {"truncated": data[:-99], "empty": b"", "flipped": flipped, "swapped": other}
            path.write_bytes(kinds[damage])
    run_add(new_add(), step=1)
    run_add(new_add(), step=2)
    assert entries(cache) == list(whole)
    if damage != "folder":  # The others have been mended.
        monkeypatch.setenv("TILEDSL_JIT", "off")
        run_add(new_add(), step=1)


def test_a_read_only_folder_serves_its_entries_and_fails_nothing(tmp_path, cache):
    action = f"""
        {LAUNCH}
        print("compiled" if "llvmlite" in sys.modules else "hit")
        if __name__ == "__main__":
            print(shift(tile.partition(np.ones(4, np.float32), (4,)), 3)[0])
    """
    script = write_script(tmp_path, action=action)
    output_here(script)
    before = entries(cache)
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    command = [sys.executable, script]
    if os.geteuid() == 0:  # Root ignores modes, unless it gives up the right to.
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert done.stdout.split() == ["125.0", "hit", "126.0", "compiled"], done.stderr
    assert done.stderr.count("cannot write to the cache") == 1
    assert entries(cache) == before


def test_a_full_disk_fails_nothing_and_leaves_nothing(cache, monkeypatch, capsys):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "replace", no_space)
    run_add(new_add())
    assert not entries(cache) and "No space left" in capsys.readouterr().err


def test_a_file_in_place_of_the_folder_fails_nothing(cache):
    cache.write_text("mine")
    run_add(new_add())
    assert cache.read_text() == "mine" and disk_cache.usage() == (0, 0)


def test_the_cap_drops_the_entries_used_longest_ago_and_no_other_file(cache, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "48K")
    (cache / "a").mkdir(parents=True)
    (cache / "a" / "notes.txt").write_text("mine" * 9999)
    disk_cache.write("dear", b"x" * 1000)
    for number in range(120):
        for path in entries(cache):  # A file system's clock is too coarse to order these.
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert disk_cache.read("dear")
        disk_cache.write(str(number), b"x" * 1000)
    assert 24 << 10 < disk_cache.usage().bytes <= 48 << 10
    assert disk_cache.read("119") and not all(disk_cache.read(str(n)) for n in range(10))
    disk_cache.clear()
    assert entries(cache) == [cache / "a" / "notes.txt"]


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("1.5k", 1536), ("500 MB", 500 << 20), ("2GiB", 2 << 30)]
)
def test_sizes(text, size, monkeypatch):
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", text)
    assert disk_cache.limit() == size


@pytest.mark.parametrize("variable", ["TILEDSL_CACHE_SIZE", "TILEDSL_JIT"])
def test_a_bad_setting_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(tile.TileError, match=f"{variable} is 'lots'"):
        run_add(new_add())


def test_the_cache_can_be_off_and_is_otherwise_in_the_platforms_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TILEDSL_CACHE", "off")
    run_add(new_add())
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("TILEDSL_CACHE")
    run_add(new_add())
    assert entries(tmp_path / "tiledsl")


def test_with_jit_off_the_error_names_the_variant_and_nothing_is_written(monkeypatch):
    add = new_add()
    run_add(add)
    monkeypatch.setenv("TILEDSL_JIT", "off")
    run_add(add, 128)
    z = np.zeros(70, np.float32)
    with pytest.raises(tile.CompileError) as caught:
        add(tile.partition(z, (32,)), np.ones(140, np.float32)[::2], 1)
    call = "add(z=f32[70] in pieces of (32,), x=f32[70] with strides (2,), step=1) on sm_"
    assert call in str(caught.value) and not z.any()


def test_a_dump_has_every_stage_in_order_even_of_cached_code(tmp_path, monkeypatch):
    assert new_add().compile(*SPECS).cubin
    monkeypatch.setenv("TILEDSL_DUMP", str(tmp_path / "dump"))
    compiled = new_add().compile(*SPECS)
    assert compiled.cubin
    (folder,) = (tmp_path / "dump").iterdir()
    files = {path.name[3:]: path for path in sorted(folder.iterdir())}
    assert list(files)[:4] == ["source.py", "traced.ir", "trim_edges.ir", "specialise.ir"]
    assert list(files)[-4:] == ["kernel.ll", "kernel.ptx", "kernel.cubin", "ptxas.txt"]
    assert list(files.values())[-5].read_text() == compiled.scheduled_ir
    assert files["kernel.ptx"].read_text() == compiled.ptx


def test_a_dump_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEDSL_DUMP", str(tmp_path / "file"))
    with pytest.raises(tile.TileError, match="TILEDSL_DUMP"):
        new_add().compile(*SPECS)
