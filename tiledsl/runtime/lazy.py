"""`DeviceOp`: work that is described first, and runs on `sync`, `await` or `graph`."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from ..errors import LaunchError
from . import driver
from .arrays import partition
from .arrays.array import as_numpy
from .arrays.foreign import is_foreign_array
from .interop.libraries import current_streams
from .interop.tracers import outside_dynamo
from .queues import commands
from .queues.graphs import Graph, recording
from .queues.streams import finished

T = TypeVar("T")
Events = dict[tuple[driver.Context, int], driver.Event]


def _replaced(value: Any, kind: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Changes each thing of some kind, in lists, dicts and tuples too, such as a partition."""
    if kind(value):
        return change(value)
    is_record = isinstance(value, tuple) and hasattr(value, "_make")
    if not is_record and type(value) not in (tuple, list, dict):
        return value
    items = list(value.values() if type(value) is dict else value)
    changed = [_replaced(item, kind, change) for item in items]
    if all(map(operator.is_, items, changed)):
        return value  # The caller may be watching this very list.
    if is_record:
        return value._make(changed)
    return dict(zip(value, changed)) if type(value) is dict else type(value)(changed)


def _is_op(value: Any) -> bool:
    return isinstance(value, DeviceOp)


def _ops_in(value: Any) -> list[DeviceOp[Any]]:
    found: list[DeviceOp[Any]] = []
    _replaced(value, _is_op, found.append)
    return found


def _to_numpy(value: Any) -> Any:
    return _replaced(value, is_foreign_array, as_numpy)


def _same(value: T) -> T:
    return value


class _State(NamedTuple):
    function: Callable[..., Any] | None
    """What is left to call. None once the op has run."""
    value: Any
    """The positional and the keyword arguments; or, once the op has run, its result."""
    events: Events
    """When these are done, so is the device's work for the op so far."""


def _raise(error: Exception) -> NoReturn:
    raise error


class DeviceOp(Generic[T]):
    """Work that has not run yet. `tile.lazy` and `kernel.lazy` make one. It runs at most once."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(function):
            raise LaunchError(f"lazy work needs a function, not {function!r}")
        self._state, self._lock = _State(function, (args, kwargs), {}), threading.RLock()

    def __repr__(self) -> str:
        return f"<tile.DeviceOp that has {'not run' if self._state.function else 'run'}>"

    def then(self, function: Callable[[T], Any]) -> DeviceOp[Any]:
        """`function(result)`, called once this op's launches are queued. It may return ops."""
        return DeviceOp(function, self)

    def partition(self, shape: Sequence[int | None], offsets: Any = None) -> DeviceOp[Any]:
        """`tile.partition(result, shape, offsets=offsets)`."""
        return DeviceOp(_same, partition(self, shape, offsets=offsets))

    def __getitem__(self, key: Any) -> DeviceOp[Any]:
        """`result[key]`: one of several results, or a view of an array."""
        return DeviceOp(operator.getitem, self, key)

    def __iter__(self) -> NoReturn:
        raise TypeError("the results of a tile.DeviceOp are not known yet; use op[0] and op[1]")

    def __bool__(self) -> NoReturn:
        raise TypeError("the result of a tile.DeviceOp is not known yet; sync it, or use `then`")

    def numpy(self) -> DeviceOp[Any]:
        """The result, with each array copied to the host. Awaiting it blocks no other task."""
        return DeviceOp(_to_numpy, self)

    @outside_dynamo
    def sync(self) -> T:
        """Run the work, wait until the device has finished it, and give the result."""
        for event in _Run().events(self):
            event.wait()
        result: T = self._state.value
        return result

    def __await__(self) -> Generator[Any, None, T]:
        for event in _Run().events(self):
            yield from finished(event).__await__()
        result: T = self._state.value
        return result

    @outside_dynamo
    def graph(self) -> Graph[T]:
        """Record the launches and copies without running them. Ops that have run are inputs."""
        if self._state.function is None:
            raise LaunchError("this op has run, so nothing is left to record; make it again")
        run = _Run(is_rehearsal=True)
        with recording() as steps:
            for event in run.events(self):
                event.wait()
        return Graph(steps, run.state(self).value)


class _Run:
    """Calls each op's function after those of its inputs. A rehearsal leaves the ops unchanged."""

    def __init__(self, *, is_rehearsal: bool = False) -> None:
        self.rehearsed: dict[DeviceOp[Any], _State] | None = {} if is_rehearsal else None

    def state(self, op: DeviceOp[Any]) -> _State:
        return op._state if self.rehearsed is None else self.rehearsed.get(op, op._state)

    def events(self, last: DeviceOp[Any]) -> Iterator[driver.Event]:
        """The caller waits for each event that this yields, and then the work is done."""
        if self.rehearsed is None and commands.is_recording():
            raise LaunchError("a graph cannot wait for a result; return the op instead")
        stack = [last]
        while stack:
            state = self.state(op := stack[-1])
            if state.function is None:
                stack.pop()
                continue
            inputs = _ops_in(state.value)
            if waiting := [each for each in inputs if self.state(each).function is not None]:
                stack += reversed(waiting)
                continue
            events = _latest(state.events, *(self.state(each).events for each in inputs))
            if state.function is _to_numpy:
                yield from events.values()
            with op._lock:
                if self.state(op) is state:  # Or else another thread or task has been here.
                    self.advance(op, state._replace(events=events))
        yield from self.state(last).events.values()

    def advance(self, op: DeviceOp[Any], state: _State) -> None:
        assert state.function is not None
        args, kwargs = _replaced(state.value, _is_op, lambda each: self.state(each).value)
        streams: set[tuple[driver.Context, int]] = set()
        try:
            with commands.scoped(streams_used=streams):
                result = state.function(*args, **kwargs)
        except BaseException as error:  # Part of its work may be done, so it must not run again.
            if not isinstance(error, Exception):
                error = LaunchError("this op was interrupted while it ran; make it again")
            if self.rehearsed is None:
                op._state = _State(_raise, ((error,), {}), {})
            raise
        events = state.events if commands.is_recording() else state.events | _events_after(streams)
        is_finished = not _ops_in(result)
        state = (
            _State(None, result, events) if is_finished else _State(_same, ((result,), {}), events)
        )
        if self.rehearsed is None:
            op._state = state
        else:
            self.rehearsed[op] = state


def _latest(*groups: Events) -> Events:
    """On one stream, a later event stands for the earlier ones."""
    events = (item for group in groups for item in group.items())
    return dict(sorted(events, key=lambda item: item[1].number))


def _events_after(streams: set[tuple[driver.Context, int]]) -> Events:
    """The function may also have called PyTorch or CuPy, which used their current streams."""
    for context in list(driver.contexts.values()):
        streams |= {(context, stream) for stream in current_streams(context.ordinal)}
    return {key: driver.Event(*key) for key in streams if not key[0].is_capturing(key[1])}


def lazy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> DeviceOp[Any]:
    """`function(*args, **kwargs)`, later. Each `DeviceOp` among the arguments gives its result."""
    return DeviceOp(function, *args, **kwargs)


def join(*ops: Any) -> DeviceOp[tuple[Any, ...]]:
    """One op whose result is a tuple of theirs. They run in this order."""
    return DeviceOp(_same, ops)
