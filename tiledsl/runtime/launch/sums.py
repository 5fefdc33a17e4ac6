"""The launch of a kernel that has sums: ordinary kernels in turn, which share a workspace.

Their plans are joined into one, whose parameters are all of theirs, so it replays as any other.
Each launch takes its workspace from the pool, on its own stream, and gives it back there.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...codegen.access_facts import Geometry
from ...codegen.program import Slot
from ...codegen.sums.planning import MAIN, Arrangement, Part
from ...frontend.parameters import Parameter, Role
from ..arrays.memory import workspace
from ..compile.sums import SummingVariants, settings_of, view_of
from .arguments import ArrayArgument
from .calls import Call
from .cuda_launch import Launch, Module, launch_arguments, lay_out, start_kernel
from .plans import Plan

_WORKSPACE = Parameter("workspace", Role.MUT)


class _Workspace(ArrayArgument):
    @property
    def geometry(self) -> Geometry:
        return super().geometry._replace(is_workspace=True)


class Steps(NamedTuple):
    """The executable of a joined plan."""

    name: str
    plans: list[Plan]
    workspace_bytes: int
    offsets: dict[int, int]
    """The parameters that point into the workspace, and how far."""

    def spans(self) -> Iterator[tuple[Plan, slice]]:
        """Each plan, and which of the parameters are its own."""
        end = 0
        for plan in self.plans:
            start, end = end, end + len(plan.info.slots)
            yield plan, slice(start, end)


def joined_plan(
    call: Call, arrangement: Arrangement, plan_for: Callable[[Call], Plan | None]
) -> Plan | None:
    """None if there is nothing to run."""
    variants, count = call.variants, len(call.arguments)
    assert isinstance(variants, SummingVariants)
    arguments, plans, slots, offsets = list(call.arguments), [], list[Slot](), {}
    main, deciding = None, set(variants.deciding_scalars)
    for step in arrangement.steps:
        places = []
        for each in step.arguments:
            places.append(each if type(each) is int else len(arguments))
            if isinstance(each, Part):
                arguments.append(_Workspace(_WORKSPACE, None, view_of(each), *[None] * 4))
            elif type(each) is not int:
                arguments.append(each)
        aliases, options = settings_of(step, call.aliases, call.options)
        own = variants.named(step.kernel, arrangement.scheme), [arguments[n] for n in places]
        if (plan := plan_for(Call(*own, aliases, options, call.stream))) is None:
            continue
        # Only the main kernel has tensor maps, and they are of the call's own arrays.
        assert all(places[each.parameter] == each.parameter for each in plan.info.tensor_maps)
        assert all(each.parameter < count for each in plan.info.tensor_maps)
        for slot in plan.info.slots:
            if slot.kind not in ("map", "workers", "log"):
                slot = slot._replace(number=places[slot.number])
            if slot.kind == "address" and slot.number >= count:
                offsets[len(slots)] = arguments[slot.number].view.address
            slots.append(slot)
        plans.append(plan)
        deciding.update(places[place] for place in plan.deciding)
        main = plan if step.kernel == MAIN else main
    if not plans:
        return None
    main, name = main or plans[0], variants.traced.kernel.name
    steps = Steps(name, plans, arrangement.nbytes, offsets)
    return main._replace(
        executable=steps if len(plans) > 1 or offsets else main.executable,
        info=main.info._replace(slots=tuple(slots)),
        deciding=sorted(place for place in deciding if place < count),
        added=arguments[count:],
    )


class StepsLaunch(Launch):
    def __init__(
        self, steps: Steps, shape: Any, parameters: Sequence[bytes], leading: Sequence[int] = ()
    ) -> None:
        self.steps, (buffer, pointers) = steps, lay_out(parameters, leading)
        self.kernels = [
            (plan.executable, *launch_arguments(plan.executable, plan.shape, pointers[span]))
            for plan, span in steps.spans()
        ]
        self.words = [
            (ctypes.c_uint64.from_address(pointers[place]), offset)
            for place, offset in steps.offsets.items()
        ]
        self.module, self.configuration, self.arguments = self.kernels[0]
        self.quick = buffer, self.arguments

    @staticmethod
    def driver_call() -> Callable[..., int]:
        """No one call of the driver makes this launch, so a replay always goes on to `start`."""
        return lambda *_: 1

    def start(self, stream: int) -> None:
        context = self.module.context
        with context.aside(), workspace(context, self.steps.workspace_bytes, stream) as address:
            for word, offset in self.words:
                word.value = address + offset
            for module, configuration, arguments in self.kernels:
                configuration.stream = stream
                start_kernel(module, arguments)


def launch_of(plan: Plan, parameters: Sequence[bytes], leading: Sequence[int] = ()) -> Launch:
    kind = Launch if isinstance(plan.executable, Module) else StepsLaunch
    return kind(plan.executable, plan.shape, parameters, leading)
