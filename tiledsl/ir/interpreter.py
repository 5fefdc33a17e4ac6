"""Runs tile IR with NumPy, one block at a time. It is the `cpu` device, and the reference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import CompileError
from .core import Constant, Kernel, Op, Region, Value
from .ops.kinds import KINDS
from .ops.sums import summing

PtxRunner = Callable[[Op, Sequence[Any]], Any]
MemoryFinder = Callable[[int], Any]


def _no_ptx(op: Op, operands: Sequence[Any]) -> Any:
    raise CompileError("the grid and the host's checks cannot use inline PTX", op.location)


class Evaluator:
    def __init__(
        self,
        values: dict[Value, Any],
        run_ptx: PtxRunner = _no_ptx,
        memory_from: MemoryFinder = lambda address: None,
    ) -> None:
        self.values = values
        self.run_ptx, self.memory_from = run_ptx, memory_from
        self.block: tuple[int, ...] = ()

    def __getitem__(self, value: Value) -> Any:
        return value.data if isinstance(value, Constant) else self.values[value]

    def execute(self, ops: Iterable[Op]) -> None:
        for op in ops:
            meaning = KINDS[op.kind].meaning
            if meaning is None:
                raise CompileError(f"`{op.kind}` exists only on a GPU", op.location)
            results = meaning(self, op, *[self[operand] for operand in op.operands])
            self.values.update(zip(op.results, results if isinstance(results, list) else [results]))

    def run(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        self.values.update(zip(region.arguments, arguments))
        self.execute(region.ops)
        return [self[value] for value in region.yielded]


def interpret(
    kernel: Kernel,
    arguments: Sequence[Any],
    grid: Sequence[int],
    run_ptx: PtxRunner,
    memory_from: MemoryFinder,
) -> None:
    """Run every block on NumPy arrays and NumPy scalars, one for each parameter."""
    machine = Evaluator({}, run_ptx, memory_from)
    with np.errstate(all="ignore"), summing(kernel, arguments) as given:
        for machine.block in itertools.product(*map(range, grid)):
            machine.run(kernel.body, given)
