"""Runs tile IR with NumPy, one block at a time. It is the `cpu` device, and the reference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import CompileError
from .core import Constant, Kernel, Op, Region, Value, slice_of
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


class Preamble:
    """The part of a kernel that the host runs before a launch: its checks and its grid."""

    def __init__(self, kernel: Kernel) -> None:
        self.body, checks = kernel.body, kernel.find("require")
        self.extents = kernel.find("blocks")[0].operands
        self.inputs = slice_of(self.extents + [value for op in checks for value in op.operands])
        self.ops = [op for op in self.body.ops if op.kind == "require" or _gives(op, self.inputs)]
        guards = [op for op in checks if "static" in op.attributes]
        self.statics = [op["static"] for op in guards]
        """The values that `tile.static` gave when the kernel was traced."""
        self.conditions = [op.operands[0] for op in guards]
        deciding = slice_of(self.conditions)
        self.guarding = [op for op in self.ops if _gives(op, deciding)]

    def _run(self, ops: Sequence[Op], arguments: Sequence[Any]) -> Evaluator:
        """Of an array, only its `shape` and `strides` are read."""
        machine = Evaluator(dict(zip(self.body.arguments, arguments)))
        with np.errstate(all="ignore"):
            machine.execute(ops)
        return machine

    def fits(self, arguments: Sequence[Any]) -> bool:
        """Whether these give the same static values."""
        if not self.conditions:
            return True
        machine = self._run(self.guarding, arguments)
        return all(machine[condition] for condition in self.conditions)

    def grid(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Raises `LaunchError` if a check fails."""
        machine = self._run(self.ops, arguments)
        return tuple(int(machine[extent]) for extent in self.extents)


def _gives(op: Op, values: set[Value]) -> bool:
    return not values.isdisjoint(op.results)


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
