"""A kernel's gradient, as ordinary kernels and the workspaces that they share.

All of them name an array or a scalar by one IR value, so a launch needs only an argument for each.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import CompileError, LaunchError, Location
from ..ir.analysis.places import Nesting, adds_once
from ..ir.core import Kernel, Op, Value, slice_of
from ..ir.dtypes import DType
from ..ir.ops.arrays import array_name, parameters_behind, parameters_reached
from ..ir.ops.memory import READS
from ..ir.ops.sums import ADDS
from .arrange import arrange
from .assumptions import Arguments, Assumptions
from .buffers import Workspace
from .flow import WRITES, Flow
from .prepare.combiners import expand_combiners
from .prepare.extremes import stop_idle_extremes
from .prepare.rescaling import freeze_maxima
from .prepare.sizes import assume_sizes
from .reverse.layouts import choose_orders, is_dense, is_restrided, permuting
from .reverse.sweep import Checker, Sweeper, Task
from .saving import Reader, Writer, may_change
from .steps import Steps, gradient_like


class Backward(NamedTuple):
    kernels: list[Kernel]
    """In the order of their launches."""
    cotangents: dict[Value, Value]
    """The parameter for each output's."""
    gradients: dict[Value, Value]
    """The parameter for each input's."""
    workspaces: list[Workspace]
    notes: dict[Location | None, str]
    """The rule that each loop got."""
    assumptions: Assumptions


class Forward:
    """The forward pass, with what it saves. That is the same at any size."""

    def __init__(
        self, kernel: Kernel, inputs: Sequence[Value], outputs: Sequence[Value], example: Arguments
    ) -> None:
        self.inputs, self.outputs = inputs, [each for each in outputs if each.dtype.is_float]
        self._notes: dict[Location | None, str] = {}
        Flow(kernel, inputs, self.outputs).check(outputs)
        kernel = expand_combiners(kernel, self._flow(kernel))
        kernel = freeze_maxima(kernel, self._flow(kernel), self._notes)
        kernel = stop_idle_extremes(kernel, self._flow(kernel))
        self._consumed = [each for each in self.outputs if _is_revisited(kernel, each)]
        reader = Reader(kernel, self.outputs, self._consumed)
        self._reading = reader.run()

        # A trial with every cotangent shows what any backward pass may read.
        cotangents = self.cotangent_parameters([each.dtype for each in self.outputs])
        task = Task(inputs, cotangents, self._consumed, {}, Assumptions(example))
        reads = Sweeper(self._reading, task).run().find(*READS)
        self.read = parameters_reached(reads)
        """The arrays whose elements it needs. Of any other, the shape and strides will do."""
        buffers = {v: each for v, each in reader.saves.buffers.items() if each.array in self.read}
        self.saved = [each.workspace for each in buffers.values()]
        kept = {store.operands[0] for store in reader.saves.stores.values()}
        _refuse_lost([op for op in reads if op.operands[0] not in kept], reader.written)
        self.kernel = Writer(kernel, buffers).run()
        self.kernel.body.arguments += [each.array for each in self.saved]

    def _flow(self, kernel: Kernel) -> Flow:
        return Flow(kernel, self.inputs, self.outputs)

    def cotangent_parameters(self, dtypes: Sequence[DType | None]) -> dict[Value, Value]:
        """For each output that has a cotangent, of that dtype."""
        pairs = zip(self.outputs, dtypes)
        return {each: gradient_like(each, dtype) for each, dtype in pairs if dtype}

    def backward(self, given: dict[Value, Value], example: Arguments) -> Backward:
        """`example` has an argument for each parameter, and for each cotangent that is `given`."""
        host, reading = Assumptions(example), self._reading
        accesses = reading.find(*READS, *WRITES)
        restrided = parameters_reached(op for op in accesses if is_restrided(op.operands[0]))
        restrided &= {*self.inputs, *given, *self._consumed}
        strided = [each for each in restrided if not host.grants(is_dense(host.builder, each))]
        _refuse_carried_strides(reading, strided)
        orders = choose_orders(reading, strided, host)

        steps, cotangents = Steps(reading, orders), dict(given)
        for output in self.outputs:
            is_usable = output not in restrided or (
                output in given
                and host.grants(is_dense(host.builder, given[output]))
                and not permuting(host.builder, output, orders.get(output))
            )
            if output in self._consumed or not is_usable:
                cotangents[output] = steps.copy(output, given.get(output))
        notes = dict(self._notes)
        task = Task(self.inputs, cotangents, self._consumed, orders, host, steps.workspaces, notes)
        if orders:
            steps.check(Checker(reading, task).run())
        reverse = Sweeper(assume_sizes(reading, self.inputs, orders, host), task).run()
        gradients = steps.write_gradients(self.inputs, arrange(reverse, task))
        return Backward(steps.kernels, given, gradients, steps.used_workspaces(), notes, host)


def _is_revisited(kernel: Kernel, output: Value) -> bool:
    """Whether an element of it may be read, or be written twice."""
    ops = [op for op in kernel.find(*READS, *WRITES) if output in parameters_behind(op.operands[0])]
    nesting, kinds = Nesting(kernel), [op.kind for op in ops]
    if set(kinds) <= set(ADDS):
        return False
    if kinds == ["scatter"]:
        return any(op.kind == "for" for op in nesting.around[ops[0]])
    return set(kinds) != {"store"} or not adds_once(nesting, ops)


def _refuse_lost(reads: Sequence[Op], written: Collection[Value]) -> None:
    for op in reads:
        if may_change(op, written):
            raise CompileError(
                f"the gradient needs what is read here from `{array_name(op.operands[0])}`,"
                " which may have changed by then; pass it as a tile.Tensor, or keep the value"
                " in a variable",
                op.location,
            )


def _refuse_carried_strides(kernel: Kernel, arrays: Collection[Value]) -> None:
    """A gradient is dense, and a stride that a loop or a branch hands on cannot be made so."""
    handed = slice_of(
        [
            each
            for op in kernel.find("yield", "for")
            for each in op.operands
            if each.is_scalar and each.dtype.is_integer
        ]
    )
    for op in kernel.find("stride"):
        if op.result in handed and op.operands[0] in arrays:
            raise LaunchError(
                f"argument `{op.operands[0].name}` must be dense for its gradient, since a loop or"
                " a branch chooses among its views; pass a copy"
            )
