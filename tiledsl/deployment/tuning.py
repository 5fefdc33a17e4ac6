"""`tile.autotune`: a kernel that picks its own pieces, constants and options."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from sys import modules
from typing import Any, TypeVar, overload

from ..errors import CompileError, LaunchError, TileError
from ..frontend.fingerprints import fingerprint
from ..frontend.parameters import Parameter, Role
from ..runtime.arrays import Partitioned, Ragged
from ..runtime.devices.gpu import MOST_CHOICES
from ..runtime.interop.libraries import is_torch
from ..runtime.interop.tracers import is_under_dynamo
from ..runtime.kernel import Kernel
from ..runtime.launch.spreading import members_of
from ..runtime.plans import DECLINED
from .candidates import Candidate, Space
from .problems import rounded
from .search import Entry, Search

File = str | os.PathLike[str] | None
Grid = int | Sequence[int] | Callable[[dict[str, Any]], int | Sequence[int]]
T = TypeVar("T")


class TunedKernel:
    """Call it as its kernel, but leave out the tuned constants, and the tuned `Out`s' pieces."""

    __iter__ = None  # Python would otherwise try every grid.

    def __init__(self, kernel: Kernel, space: Space, file: File) -> None:
        if not isinstance(kernel, Kernel):
            raise CompileError(f"autotune goes on a @tile.entry kernel, not {kernel!r}")
        self._kernel, self._search = kernel, Search(kernel._definition, space, file)
        self._grid: Grid | None = None
        self._with_options: dict[Candidate, Kernel] = {}
        self._choices = self._search.choices_for(kernel._options)
        self._unplanned: dict[Hashable, Candidate] = {}
        """By exact sizes, for calls that can have no plan, such as those with JAX's arrays."""
        self.__doc__ = kernel.__doc__

    @property
    def name(self) -> str:
        return self._kernel.name

    def __repr__(self) -> str:
        return f"<tile.TunedKernel {self.name}>"

    def __deepcopy__(self, memo: Any) -> TunedKernel:
        return self

    def options(self, **options: Any) -> TunedKernel:
        """As `Kernel.options`. An option that a candidate sets is the candidate's."""
        tuned = copy.copy(self)
        tuned._kernel, tuned._with_options = self._kernel.options(**options), {}
        tuned._choices = self._search.choices_for(tuned._kernel._options)
        return tuned

    def __getitem__(self, grid: Grid) -> TunedKernel:
        """This kernel on a grid, which may be a function of a candidate's dict."""
        tuned = copy.copy(self)
        tuned._grid = grid
        return tuned

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launch once with the best candidate, after tuning if none is known."""
        if "torch._dynamo" in modules and is_under_dynamo():
            return modules["torch"].compiler.disable(self.__call__)(*args, **kwargs)
        return self._with_entry(args, kwargs, Entry.launch)

    def _with_entry(
        self, args: Sequence[Any], kwargs: dict[str, Any], use: Callable[[Entry], T]
    ) -> T:
        try:
            given = self._search.bind(args, kwargs)
            grid = None if self._grid is None else self._grid_for(self._search.first)
            if (candidate := self._choices.find(None, grid, given)) is DECLINED:
                candidate = self._unplanned.get(self._glance(grid, given))
            if candidate is not None:
                try:
                    return use(self._entry(candidate, given))
                except (LaunchError, CompileError):
                    pass  # Nothing has been written, and another candidate may fit.
            entry, is_settled = self._choose(given)
            if is_settled:
                self._choices.learn(self._rehearse, None, grid, given)
                if len(self._unplanned) >= MOST_CHOICES:
                    self._unplanned.clear()
                self._unplanned[self._glance(grid, given)] = entry.candidate
            return use(entry)
        except TileError as error:
            raise error.with_traceback(None) from None

    def choice(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The candidate that a launch would use. It may tune, but writes no argument."""
        try:
            given = self._search.bind(args, kwargs)
            return dict(self._choose(given)[0].candidate.settings)
        except TileError as error:
            raise error.with_traceback(None) from None

    def _choose(self, given: Sequence[Any]) -> tuple[Entry, bool]:
        return self._search.choose(functools.partial(self._entry, given=given))

    def _rehearse(self, grid: Any, given: Sequence[Any]) -> Candidate:
        if grid is not None:
            rounded(self._kernel[grid]._grid or ())
        return self._search.rehearse(functools.partial(self._entry, given=given))

    def _entry(self, candidate: Candidate, given: Sequence[Any]) -> Entry:
        if (kernel := self._with_options.get(candidate)) is None:
            kernel = self._with_options[candidate] = self._kernel.options(**candidate.options)
        if self._grid is not None:
            kernel = kernel[self._grid_for(candidate)]
        return Entry(candidate, kernel, candidate.complete(kernel._definition.parameters, given))

    def _grid_for(self, candidate: Candidate) -> Any:
        return self._grid(dict(candidate.settings)) if callable(self._grid) else self._grid

    def _glance(self, grid: Any, given: Sequence[Any]) -> Hashable:
        """Quick, and need not be exact: the kernel itself checks each launch."""
        settings = self._choices, os.environ.get("TILEDSL_DEVICE"), fingerprint(grid)
        return *settings, *map(_glance_at, self._search.parameters, given)


def _glance_at(parameter: Parameter, value: Any) -> Hashable:
    if parameter.role is Role.CONST:
        return fingerprint(value)
    if parameter.dtype is not None or value is None:
        return None
    if parameter.role is Role.TUPLE or parameter.is_list:
        return tuple([_glance_at(*member) for member in members_of(parameter, value)])
    if type(value) is Ragged:
        return value.piece, _metadata(value.array), _metadata(value.offsets)
    array, piece = value if type(value) is Partitioned else (value, None)
    return piece, _metadata(array)


def _metadata(array: Any) -> Hashable:
    try:
        strides = array.stride() if is_torch(array) else getattr(array, "strides", None)
        return array.shape, array.dtype, strides
    except (AttributeError, RuntimeError):  # None, an address, or what a launch will refuse
        return None


@overload
def autotune(kernel: Kernel, candidates: Space, /, *, file: File = None) -> TunedKernel: ...
@overload
def autotune(candidates: Space, /, *, file: File = None) -> Callable[[Kernel], TunedKernel]: ...
def autotune(first: Any, candidates: Any = None, /, *, file: File = None) -> Any:
    """Let a kernel time `candidates` for each kind of call, and use the fastest.

    They are a dict of lists, all of whose combinations are tried, or a list of dicts. A name is a
    `tile.Out`, whose values are piece shapes; a `tile.Const`; or an option. Choices are saved in
    `file`, or else in the disk cache. Without the kernel, this is a decorator.
    """
    if candidates is None and not callable(first):
        return lambda kernel: TunedKernel(kernel, first, file)
    return TunedKernel(first, candidates, file)
