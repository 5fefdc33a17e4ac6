"""The compile driver goes from IR to a cubin with nothing of the runtime's."""

import re

import pytest

import tiledsl as tile
from tiledsl.codegen.access_facts import Geometry
from tiledsl.codegen.driver import Compilation
from tiledsl.codegen.facts import FactAnalysis
from tiledsl.codegen.targets import TARGETS, Options
from tiledsl.ir import parse


@tile.entry
def double(out: tile.Out, x: tile.Tensor):
    out.store(2 * x.load_like(out))


@pytest.fixture(scope="module")
def expected():
    x = tile.spec(1024, tile.f32)
    return double.options(line_info=False).compile(x.partition((256,)), x, target="sm_80")


def compilation_of(text, observer=None):
    kernel, arguments = parse(text), [Geometry((1024,), (1,), 0)] * 2
    whole = FactAnalysis(kernel)
    analysis = FactAnalysis(whole.trimmed(whole.edges(arguments)))
    facts, options = analysis.facts(arguments, (4,), ()), Options(line_info=False)
    return Compilation(text, kernel, analysis, facts, TARGETS["sm_80"], options, observer)


def test_it_reads_no_setting_and_writes_no_file(expected, tmp_path, monkeypatch):
    ptx = expected.ptx
    monkeypatch.setenv("TILEDSL_JIT", "off")
    monkeypatch.setenv("TILEDSL_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEDSL_DUMP", str(tmp_path))
    compilation = compilation_of(expected.ir)
    assert compilation.ptx == ptx and compilation.assembly.cubin.startswith(b"\x7fELF")
    assert not list(tmp_path.iterdir())


def test_each_stage_is_made_once_and_only_when_it_is_read(expected):
    names = []
    compilation = compilation_of(expected.ir, lambda name, content: names.append(name))
    assert not names
    assert compilation.llvm is compilation.llvm
    assert (names[0], names[-1], names.count("kernel.ll")) == ("traced.ir", "kernel.ll", 1)


def test_the_entry_has_a_parameter_for_each_slot(expected):
    compilation = compilation_of(expected.ir)
    kinds = [slot.kind for slot in compilation.launch_info.slots]
    assert kinds == ["address", "extent", "stride"] * 2
    assert len(re.findall(r"^\s*\.param ", compilation.ptx, re.MULTILINE)) == len(kinds)
