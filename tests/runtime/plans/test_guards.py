"""A guard never accepts a call for which Python would have decided anything else.

TILEDSL_FUZZ_GUARDS=N tries N random kernels.
"""

import contextlib
import itertools
import operator
import os
import random

import numpy as np
import pytest
from fuzz.rules import generate
from support import catalogue, library_catalogue

import tiledsl as tile
from tiledsl.codegen.access_facts import Geometry
from tiledsl.ir.analysis import symbols
from tiledsl.ir.analysis.guards import Node
from tiledsl.ir.dtypes import f32
from tiledsl.runtime.arrays.strided import Strided, may_overlap
from tiledsl.runtime.launch.spreading import spread
from tiledsl.runtime.plans.reading import Reader
from tiledsl.runtime.programs import assembler, machine, python
from tiledsl.runtime.programs.nodes import DECLINED, Program, as_object

KERNELS = int(os.environ.get("TILEDSL_FUZZ_GUARDS", 40))
pytestmark = pytest.mark.filterwarnings("ignore::tiledsl.CompileWarning")


def guarded(function, numbers):
    """What `function` makes of symbols for `numbers`, as a program of each backend."""
    reader, given = Reader(is_native=False), Node("input")
    result = as_object(function(reader.read(given, numbers)))
    program = Program([given], reader.guards.finish(), [result])
    programs = [python.function_of(program)]
    if machine.image(may_compile=True):
        with contextlib.suppress(assembler.TooWide):
            programs.append(assembler.function_of(program, machine.current()))
    return programs


def accepted(function, numbers, others):
    """How many of `others` the guards for `numbers` accept. Each must get the right answer."""
    count, (in_python, *natively) = 0, guarded(function, numbers)
    assert in_python(numbers) == function(numbers)
    for other in others:
        if (result := in_python(other)) is not DECLINED:
            assert result == function(other), (numbers, other)
            count += 1
        assert all(each(other) in (result, DECLINED) for each in natively), (numbers, other)
    return count


STEPS = [
    *(operator.add, operator.sub, operator.mul, min, max, symbols.maximum, symbols.minimum),
    *(symbols.gcd, operator.lt, operator.eq, operator.ge),
    lambda a, b: a // b if b else -a,
    lambda a, b: a % b if b else abs(a),
    lambda a, b: tile.cdiv(a, b) if b > 0 else a >> 3,
    lambda a, b: 1 << (a.bit_length() + 1) // 2,
    lambda a, b: b if a % 8 else int(b % 3),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_arithmetic_on_symbols(seed):
    draw, count = random.Random(seed), 0

    def numbers():
        limit = draw.choice([4, 40, 40, 1000, 1 << 33, 1 << 62])
        return tuple(draw.randint(-limit // 4, limit) for _ in range(3))

    for _ in range(250):
        constants = draw.choices([-7, -1, 0, 1, 2, 3, 8, 12, 64, 1 << 31, 1 << 63], k=3)
        steps = [(draw.choice(STEPS), draw.randrange(n), draw.randrange(n)) for n in range(6, 14)]

        def function(inputs, constants=constants, steps=steps):
            values = [*inputs, *constants]
            for step, a, b in steps:
                values.append(step(values[a], values[b]) + 0)
            return tuple(values)

        count += accepted(function, numbers(), [numbers() for _ in range(40)])
    assert count > 1500


def test_the_machine_gives_what_python_does_unless_a_number_overflows():
    edges = [0, 1, -1, 2, 6, -9, 1 << 32, 3 << 40, (1 << 63) - 1, -(1 << 63)]
    for step, (a, b) in itertools.product(STEPS, itertools.product(edges, repeat=2)):

        def function(pair, step=step):
            return (step(*pair),)

        for program in guarded(function, (a, b)):
            may_overflow = max(abs(a), abs(b)) >= 1 << 32
            assert program((a, b)) in [function((a, b))] + [DECLINED] * may_overflow


def near(draw, numbers):
    """Numbers that were equal mostly stay so, or else no guard would hold."""
    changes = [
        lambda n: n,
        lambda n: n + 64 * draw.randrange(50) * (n > 1),
        lambda n: n + draw.randrange(-2, 3) * (n > 1),
        lambda n: n * draw.choice([2, 3, 1 << 10, 1 << 22, 1 << 30]),
    ]
    weights = [draw.random() * 12, 3, 1, 1]
    new = {n: draw.choices(changes, weights)[0](n) for n in set(numbers)}
    changed = [new[n] for n in numbers]
    if draw.random() < 0.3:
        changed[draw.randrange(len(changed))] += draw.choice([1, 2, 4, 8, 64])
    return tuple(changed)


def sizes_accepted(kernel, args, kwargs, draw):
    """Of the grid, the host's checks and both rounds of facts."""
    definition = kernel._definition
    leaves, values = spread(definition.parameters, definition.bind(args, kwargs))
    call = kernel._prepare(leaves, values, kernel._grid)
    variants, examples = call.variants, call.geometries

    def is_size(each):
        return not isinstance(each, Geometry) and each.dtype == np.int64

    def decide(numbers):
        rest, arguments = iter(numbers), []
        for each in examples:
            if isinstance(each, Geometry) and not each.items:
                shape, strides = (tuple(itertools.islice(rest, len(each.shape))) for _ in "ab")
                strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, strides))
                each = Geometry(shape, strides, next(rest) * 8 % 16 + each.misalignment % 8)
            arguments.append(symbols.as_scalar(next(rest), tile.i64) if is_size(each) else each)
        try:
            grid = variants.grid(arguments)
        except tile.LaunchError:
            return ("refused",)
        edges = variants.analysis.edges(arguments)
        return grid, edges, variants._analysis_for(edges).facts(arguments, grid, call.aliases)

    numbers = []
    for each in examples:
        if isinstance(each, Geometry) and not each.items:
            numbers += [*each.shape, *each.strides, each.misalignment // 8]
        numbers += [int(each)] if is_size(each) else []
    others = {near(draw, numbers) for _ in range(25 * bool(numbers))} - {tuple(numbers)}
    fitting = [other for other in others if max(map(abs, other)) < 1 << 63]
    return accepted(decide, tuple(numbers), fitting)


def test_the_facts_of_our_own_kernels():
    draw, cases = random.Random(0), [*catalogue.CASES.values(), *library_catalogue.CASES.values()]
    counts = [sizes_accepted(kernel, args, {}, draw) for kernel, *args in cases]
    assert sum(map(bool, counts)) > 0.8 * len(cases)


@pytest.mark.parametrize("shard", range(4))
def test_the_facts_of_random_kernels(shard, cpu):
    draw, count = random.Random(shard), 0
    cases = filter(None, (generate(random.Random(f"{shard} {n}")) for n in itertools.count()))
    for case in itertools.islice(cases, KERNELS // 4):
        kernel, arguments, _ = case.prepared()
        count += sizes_accepted(kernel, (), arguments, draw)
    assert count > KERNELS // 8


def test_overlap():
    draw, memory = random.Random(0), np.zeros(4096, np.float32)

    def views(numbers):
        return [Strided(4 * n[0], f32, n[1:3], n[3:]) for n in (numbers[:5], numbers[5:])]

    def numbers():
        pitch = draw.choice([8, 16, 16, 24])
        return tuple(
            each
            for _ in "ab"
            for each in (
                *(draw.randrange(1024, 1060), draw.randint(1, 4), draw.randint(0, 8)),
                *(draw.choice([pitch, pitch, -pitch, 5]), draw.choice([1, 1, 2, -1])),
            )
        )

    count = 0
    for _ in range(300):
        example = numbers()
        a, b = (view.over(memory, view.address) for view in views(example))
        assert may_overlap(*views(example)) == np.shares_memory(a, b)
        count += accepted(
            lambda n: (may_overlap(*views(n)),), example, [numbers() for _ in range(30)]
        )
    assert count > 100
