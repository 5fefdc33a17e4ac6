"""Finds the candidate for a call: the one on record, or else the fastest of those that fit."""

from __future__ import annotations

import hashlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codegen.targets import Options
from ..errors import CompileError, LaunchError, OutOfMemoryError, TileError
from ..ir.ops.arrays import parameters_reached
from ..ir.ops.memory import WRITES
from ..runtime import devices, settings
from ..runtime.devices.cuda import Gpu
from ..runtime.devices.gpu import GpuBase
from ..runtime.kernel import Kernel
from ..runtime.launch.calls import Call
from ..runtime.launch.definitions import Binder, Definition
from ..runtime.launch.spreading import replace_arrays
from ..runtime.notices import say_once, with_progress
from ..runtime.plans import Plans
from ..runtime.queues import commands
from ..runtime.queues.streams import is_capturing
from .candidates import Candidate, Space, read_space
from .constants import spelling
from .problems import describe_call
from .records import CachedRecords, Record, RecordFile
from .trials import Scratch, race

_TUNING = threading.RLock()
"""Two searches at once would spoil each other's times."""


class Entry(NamedTuple):
    """A candidate, applied to one call."""

    candidate: Candidate
    kernel: Kernel
    values: list[Any]

    def launch(self) -> Any:
        return self.kernel._run(self.values)

    def check(self) -> Call:
        call = self.kernel._prepare_launch(self.kernel._grid, self.values)
        call.grid()
        return call

    def compile(self) -> None:
        call = self.check()
        devices.device_for(call.arrays, call.stream).prepare(call)

    def compile_whole(self) -> None:
        """Tiles that overflow the GPU are slow to assemble and to run, so they come last."""
        call = self.check()
        device, grid = devices.device_for(call.arrays, call.stream), call.grid()
        is_scheduled = isinstance(device, GpuBase) and all(grid)
        if is_scheduled and call.compiled(grid, device.target)._launch_info.is_piecewise:
            raise CompileError("its tiles are too large")
        self.compile()

    def bound_to(self, scratch: Scratch) -> Callable[[], Any]:
        definition = self.kernel._definition
        values = replace_arrays(
            definition.parameters,
            self.values,
            lambda p, array: scratch.stand_ins.get(p.name, array),
        )
        args, kwargs = definition.unbind(values)
        return self.kernel.bind(*args, **kwargs)


def timed_device(call: Call) -> str | None:
    """None on `cpu` and `sim`, whose times say nothing of a GPU's."""
    device = devices.device_for(call.arrays, call.stream)
    return f"{device.context.name}, {device.target.name}" if isinstance(device, Gpu) else None


class Search:
    def __init__(
        self, definition: Definition, space: Space, file: str | os.PathLike[str] | None
    ) -> None:
        self._name, self._file = definition.name, None if file is None else RecordFile(file)
        self._candidates = read_space(space, definition.parameters)
        self._among = hashlib.sha256(" ".join(sorted(self._candidates)).encode()).hexdigest()[:12]
        self._found: dict[str, list[Record]] = {}
        self._choices: dict[Options, Plans] = {}
        self.first = next(iter(self._candidates.values()))
        self.parameters = [p for p in definition.parameters if p.name not in self.first.constants]
        """Those that the caller gives."""
        declared = [definition.signature.parameters[each.name] for each in self.parameters]
        self.bind = Binder(self._name, definition.signature.replace(parameters=declared)).bind

    def choices_for(self, options: Options) -> Plans:
        """Plans that launch nothing, and give the candidate."""
        return self._choices.get(options) or self._choices.setdefault(options, Plans())

    def _describe(
        self, apply: Callable[[Candidate], Entry]
    ) -> tuple[dict[str, Entry], Call, Record]:
        """Each candidate's entry, the call of the first that fits, and the problem."""
        entries = {name: apply(candidate) for name, candidate in self._candidates.items()}
        sample = entries[min(entries)]  # Records outlast a change in the candidates' order.
        call = self._first_that_fits(entries.values(), Entry.check).check()
        problem = {
            "kernel": self._name,
            "device": timed_device(call),
            "arguments": describe_call(sample.kernel, sample.candidate, sample.values, call),
            "among": self._among,
        }
        return entries, call, problem

    def rehearse(self, apply: Callable[[Candidate], Entry]) -> Candidate:
        """What `choose` has settled on. It leaves the guards of the class, and of each refusal."""
        entries, _, problem = self._describe(apply)
        found = self._found.get(spelling(problem), [])
        return (_recorded(entries, found, problem) or self._first_that_compiles(entries)).candidate

    def choose(self, apply: Callable[[Candidate], Entry]) -> tuple[Entry, bool]:
        """The entry to launch, and whether it is also the answer for later calls like this one."""
        entries, call, problem = self._describe(apply)
        records = self._file or CachedRecords(call.variants.source)
        with _TUNING:
            found = self._found.setdefault(spelling(problem), [])
            if entry := _recorded(entries, found, problem):
                return entry, True
            known = self._checked(records.find(problem))
            if not (entry := _recorded(entries, known, problem)):
                if commands.scope().rehearsal:  # A real call would try them all.
                    for entry in entries.values():
                        _refusal(Entry.launch, entry)
                    return self._first_that_fits(entries.values(), Entry.launch), False
                if problem["device"] is None or not math.prod(call.grid()):
                    return self._first_that_compiles(entries), True
                if not settings.is_on("TILEDSL_JIT"):
                    raise CompileError(f"TILEDSL_JIT is off, and no choice is saved for {problem}")
                if is_capturing(call.stream_used()):
                    return self._untimed(entries, "a graph is being captured"), False
                if obstacle := _obstacle(call):
                    return self._untimed(entries, obstacle), True
                try:
                    entry, seconds = self._fastest(list(entries.values()), call)
                except OutOfMemoryError:
                    entry = self._untimed(entries, "its outputs leave no room for copies")
                else:
                    microseconds = round(seconds * 1e6, 1)
                    answer = {"choice": entry.candidate.saved, "microseconds": microseconds}
                    records.add(problem | answer, known)
                    # Processes that tuned at once all take the choice that was saved first.
                    entry = _recorded(entries, records.find(problem), problem) or entry
            found.append(problem | {"choice": entry.candidate.saved})
            return entry, True

    def _checked(self, records: list[Record]) -> list[Record]:
        for record in records:
            if (choice := spelling(record["choice"])) not in self._candidates:
                raise TileError(
                    f"the tuning file has {choice} for {self._name}, which is not one of its"
                    " candidates; correct or delete that record"
                )
        return records

    def _untimed(self, entries: dict[str, Entry], reason: str) -> Entry:
        say_once(f"{self._name} uses its first candidate that fits, untuned, since {reason}")
        return self._first_that_compiles(entries)

    def _first_that_compiles(self, entries: dict[str, Entry]) -> Entry:
        whole = (e for e in entries.values() if _refusal(Entry.compile_whole, e) is None)
        return next(whole, None) or self._first_that_fits(entries.values(), Entry.compile)

    def _first_that_fits(self, entries: Iterable[Entry], step: Callable[[Entry], Any]) -> Entry:
        refusals = {}
        for entry in entries:
            if (refusal := _refusal(step, entry)) is None:
                return entry
            refusals[entry.candidate] = refusal
        raise self._none_fits(refusals)

    def _none_fits(self, refusals: dict[Candidate, TileError]) -> TileError:
        first = next(iter(refusals.values()))
        if all(str(refusal) == str(first) for refusal in refusals.values()):
            return first
        reasons = (f"\n  {each}: {str(why).splitlines()[0]}" for each, why in refusals.items())
        return type(first)(f"no candidate of {self._name} fits this call:{''.join(reasons)}")

    def _refusals(
        self, step: Callable[[Entry], Any], entries: Sequence[Entry]
    ) -> list[TileError | None]:
        from concurrent.futures import ThreadPoolExecutor

        # ptxas and LLVM, which take most of the time, run outside Python's lock.
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            jobs = [pool.submit(_refusal, step, entry) for entry in entries]
            return [
                job.result() for job in with_progress(jobs, f"tuning {self._name}", "candidate")
            ]
        finally:
            pool.shutdown(cancel_futures=True)

    def _fastest(self, entries: Sequence[Entry], call: Call) -> tuple[Entry, float]:
        if all(refusals := self._refusals(Entry.compile_whole, entries)):
            refusals = self._refusals(Entry.compile, entries)
        fitting = [entry for entry, refusal in zip(entries, refusals) if refusal is None]
        if not fitting:
            raise self._none_fits({e.candidate: why for e, why in zip(entries, refusals) if why})
        with call.stream_used():
            scratch = Scratch(call.arrays)
            times = race(scratch, [entry.bound_to(scratch) for entry in fitting])
        best = fitting[times.index(min(times))]
        print(
            f"tiledsl: tuned {self._name}: {best.candidate} takes {min(times) * 1e6:.1f} us;"
            f" {len(fitting)} of {len(entries)} candidates fit",
            file=sys.stderr,
        )
        return best, min(times)


def _refusal(step: Callable[[Entry], Any], entry: Entry) -> TileError | None:
    try:
        step(entry)
    except (LaunchError, CompileError) as error:
        return error
    return None


def _recorded(entries: dict[str, Entry], records: list[Record], problem: Record) -> Entry | None:
    """A choice may not fit every size of its class. `cpu` and `sim` follow any GPU's choice."""
    for record in records:
        entry = entries.get(spelling(record["choice"]))
        if entry and problem["device"] in (None, record["device"]):
            # With the compiler off, what the choice lacks is an error and not a reason to pass on.
            step = Entry.compile if settings.is_on("TILEDSL_JIT") else Entry.check
            if _refusal(step, entry) is None:
                return entry
    return None


def _obstacle(call: Call) -> str | None:
    kernel = call.variants.traced.kernel
    if kernel.find("print"):
        return "it prints"
    is_bare = any(isinstance(array.source, int | np.integer) for array in call.arrays)
    if is_bare or any(each.made_by("pointer") for each in parameters_reached(kernel.find(*WRITES))):
        return "the memory behind a bare address cannot be copied"
    return None
