"""IR text reads back as it was written, and damaged text gives an error that points into it."""

import contextlib
import functools
import random
import re
import time

import pytest
from fuzz.rules import generate
from hypothesis import given, settings
from hypothesis import strategies as st

import tiledsl as tile
from tiledsl import ir

KERNELS = 24
HEADER = 'tile_ir 1\nkernel "k"() {\n  blocks()\n'
TOKEN = re.compile(r'"[^"\n]*"|[%@]?[\w.]+|\S')
STRANGERS = [
    *'(){}[]<>|,:=#%@"\\\n\0é',
    *["-1", "0", "1.5", "1e999", "0x", "0xfffffffffffffffff", "9" * 5000, "none", "()", "(())"],
    *["array<f32, 99999999>", "ring<2>", "shared<f16[3], 16>", "f32[9999999999, 9999999999]"],
    *["@999", "yield()", '"\\ud800"', '"\\x"', "\u0663", "\u00b2"],
]


@functools.cache
def texts(seed):
    """The tile IR and the scheduled IR of a random kernel."""
    generator = random.Random(seed)
    while True:
        with contextlib.suppress(tile.CompileError):
            if case := generate(generator):
                kernel, arguments, _ = case.prepared()
                compiled = kernel.compile(**arguments, target=case.target)
                return compiled.ir, compiled.scheduled_ir


def refusal(text):
    with pytest.raises(tile.CompileError) as caught:
        ir.parse(text, "damaged.ir")
    return caught.value


@pytest.mark.parametrize("seed", range(KERNELS))
def test_text_reads_back_the_same(seed):
    for text in texts(seed):
        assert str(ir.parse(text)) == text


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: ("# A note.\n\n" + text).replace("\n", "\r"),
        lambda text: text.replace("  ", "\t").replace("\n", "  # a note\n\n").rstrip(),
    ],
    ids=["crlf", "bom", "cr", "tabs and comments"],
)
def test_text_survives_an_editor(resave):
    for text in texts(0):
        assert str(ir.parse(resave(text))) == text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_error_names_its_line_and_column(newline):
    error = refusal((HEADER + "  %a = neg(%b) : f32\n}\n").replace("\n", newline))
    assert error.message == "%b is not defined"
    assert (error.location.line, error.location.column) == (4, 11)


def damage(text, generator):
    spans = [match.span() for match in TOKEN.finditer(text)]
    (start, end), lines = generator.choice(spans), text.splitlines(True)
    others = [text[slice(*span)] for span in spans]
    line, other = (generator.randrange(len(lines)) for _ in range(2))
    # A token of the same class passes the grammar, and so reaches the verifier.
    alike = [t for t in others if (t[0].isalnum(), t[0].isdigit()) == _class_at(text, start)]
    replacement = generator.choice([[""], STRANGERS, others, alike, alike, alike])
    types = re.findall(r"(?<=: )(?:\w+<.*?>|\w+(?:\[.*?\])?(?:@\d+)?)", text)
    return generator.choice(
        [
            *[text[:start] + generator.choice(replacement) + text[end:]] * 6,
            text[:start] + text[start:].replace(*generator.choices(types, k=2), 1),
            text[:start] + re.sub(r", [^,()]+(?=[,)])", "", text[start:], count=1),
            text[:start],
            "".join(lines[:line] + lines[line + 1 :]),
            "".join([*lines[:line], lines[other], *lines[line:]]),
        ]
    )


def _class_at(text, place):
    return text[place].isalnum(), text[place].isdigit()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, KERNELS - 1), st.integers(0, 1), st.randoms(use_true_random=True))
def test_damaged_text_is_valid_or_gives_a_located_error(seed, stage, generator):
    text = damage(texts(seed)[stage], generator)
    try:
        printed = str(ir.parse(text, "damaged.ir"))
    except tile.CompileError as error:
        assert error.location.file == "damaged.ir"
        assert 1 <= error.location.line <= text.count("\n") + 1
        assert len(str(error)) < 500
    else:
        assert str(ir.parse(printed)) == printed


@pytest.mark.parametrize(
    "body",
    [
        "if(bool true) {\n" * 10_000 + "} {}\n" * 10_000,
        "if(bool true) {\n" * 10_000,
        "barrier(x=" + "(" * 10_000 + ")" * 10_001,
    ],
    ids=["regions", "unclosed regions", "attribute"],
)
def test_deep_nesting_is_refused_quickly(body):
    start = time.process_time()
    error = refusal(HEADER + body + "\n}\n")
    assert time.process_time() - start < 2
    assert "deep" in error.message
    assert error.location.line >= 4
