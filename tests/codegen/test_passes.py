"""Each pass alone, from a file of IR to a snapshot; and the IR between passes in whole compiles."""

import re
from pathlib import Path

import pytest
from support import catalogue

import tiledsl as tile
from tiledsl import cli
from tiledsl.codegen import journal
from tiledsl.codegen.schedule import schedule
from tiledsl.codegen.schedule.passes import PASSES

INPUTS = {path.stem: path for path in sorted(Path(__file__).with_name("passes").glob("*.ir"))}
NAMES = [each.__name__ for each in PASSES]


def opt(capsys, *words, status=0):
    assert cli.main(["opt", *map(str, words)]) == status
    return capsys.readouterr()[bool(status)]


def test_every_pass_has_an_input_and_is_listed(capsys):
    assert {case.partition(".")[0] for case in INPUTS} == set(NAMES)
    assert [line.split()[0] for line in opt(capsys, "--list").splitlines()] == NAMES


@pytest.mark.parametrize("case", INPUTS)
def test_a_pass_alone(case, capsys, stored):
    """An input's first line says what it shows, and its second may give flags."""
    text = INPUTS[case].read_text(encoding="utf-8")
    flags = "".join(re.findall(r"# opt: (.*)", text)).split()
    result = opt(capsys, "--pass", case.partition(".")[0], *flags, INPUTS[case])
    assert result != str(tile.ir.parse(text))
    assert result == stored(f"passes/{case}", "ir")


def test_passes_run_in_the_order_given(capsys):
    result = opt(capsys, *(f"--pass={name}" for name in NAMES), INPUTS["specialise"])
    assert "shared_bytes=0" in result and "]@0" in result


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--pass", "banana", INPUTS["specialise"]], 2, "there is no pass `banana`"),
        (["--pass", "specialise"], 2, "give a file"),
        (["--pass", "assign_layouts", INPUTS["specialise"]], 1, "as the passes before it leave it"),
    ],
)
def test_a_mistaken_command(capsys, words, status, message):
    assert message in opt(capsys, *words, status=status)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", catalogue.CASES)
def test_the_ir_is_valid_after_every_pass(name, target):
    compilation, texts = catalogue.compiled(name, target)._compilation, {}
    with journal.recording(journal.Journal([], lambda name, ir: texts.update({str(ir): name}))):
        schedule(compilation.analysis, compilation.facts, compilation.target, compilation.options)
    assert NAMES[-1] in texts.values()
    for text, after in texts.items():
        assert str(tile.ir.parse(text, after)) == text


def test_opt_keeps_to_the_target_that_it_is_given(capsys):
    words = "--target", "sm_75", "--option", "stages=3", INPUTS["pipeline_loads"]
    text = opt(capsys, "--pass", "pipeline_loads", *words)
    assert 'target="sm_75"' in text and set(re.findall(r"slots=(\d+)", text)) == {"1"}
