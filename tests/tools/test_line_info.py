"""Line information names the Python line, and changes nothing else."""

import re
import shutil
import struct
import subprocess
import sys

import pytest
from support import ROOT
from support import tool_kernels as kernels
from support.catalogue import CASES

import tiledsl as tile
from tiledsl.inspection.ptx import located_lines, without_line_info


def machine_code(cubin):
    """The ELF file's executable sections."""
    (table,), (size, count) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<HH", cubin, 58),
    )
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + n * size) for n in range(count))
    return [cubin[start : start + length] for flags, start, length in sections if flags & 4]


@pytest.mark.parametrize("name", ["add", "softmax", "gemm"])
def test_the_code_is_the_same_without_it(name):
    kernel, *arguments = CASES[name]
    plain, located = (kernel.options(line_info=on).compile(*arguments) for on in (False, True))
    assert without_line_info(located.ptx) == plain.ptx != located.ptx
    assert machine_code(located.cubin) == machine_code(plain.cubin) != []


def test_instructions_name_their_lines():
    x = tile.spec(4096, tile.f32)
    ptx = kernels.scale.options(line_info=True).compile(x.partition((512,)), x).ptx
    assert re.search(r'\.file\s+1 ".*tool_kernels\.py"', ptx)
    for opcode, text in [("ld.global", "loaded = "), ("st.global", "store(scaled)")]:
        assert {n for line, n in located_lines(ptx) if opcode in line} == {kernels.line_of(text)}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_names_the_line(gpu):
    script = (
        f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests')]};"
        " import tiledsl as tile; from support import tool_kernels;"
        " a = tile.device.zeros(128);"
        " tool_kernels.fill.options(line_info=True)[2](a.ptr, 256); tile.device.synchronize()"
    )
    command = ["compute-sanitizer", "--print-limit", "1", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert f"tool_kernels.py:{kernels.line_of('tile.view')}" in done.stdout
