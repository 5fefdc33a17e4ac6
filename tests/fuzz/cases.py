"""A kernel with its arguments, and the comparison of the NumPy model with each device."""

import ast
import collections
import dataclasses
import hashlib
import itertools
import linecache
import math
import os
import re
import traceback
import typing
from unittest import mock

import numpy as np
from fuzz.model_numbers import BOOL, DTYPES, F64, cast, is_float
from fuzz.model_tiles import Tile, language
from fuzz.model_views import ViewList, block_view, enter_block

import tiledsl as tile

SPECIAL_FLOATS = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    0.5,
    2.5,
    255.5,
    65504,
    2.0**31,
    2.0**63,
    1e-40,
]
ALIGNMENT = 256


@dataclasses.dataclass(frozen=True)
class Array:
    """An argument, which lies somewhere in a larger buffer of random values."""

    dtype: str
    shape: tuple
    content: str
    seed: int
    order: tuple
    """The axes, from the slowest in memory to the fastest."""
    steps: tuple
    """For each axis: 1 is dense, 2 skips every other place, -1 runs backward and 0 repeats."""
    row_multiple: int = 1
    offset: int = 0
    piece: tuple | None = None
    is_address: bool = False
    """The kernel gets only its address, so the buffer is on the device."""

    def build(self, buffer=None):
        """The buffer, and the argument's view of it."""
        strides, size = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis] = size * self.steps[axis]
            size *= max(self.shape[axis] * abs(self.steps[axis]), 1)
            size += -size % self.row_multiple
        if buffer is None:
            buffer = _aligned(self._values(self.offset + size + 16))
        first = self.offset - sum(min(s, 0) * max(n - 1, 0) for s, n in zip(strides, self.shape))
        in_bytes = [stride * buffer.itemsize for stride in strides]
        return buffer, np.ndarray(
            self.shape, buffer.dtype, buffer, first * buffer.itemsize, in_bytes
        )

    def _values(self, count):
        random, dtype = np.random.default_rng(self.seed), DTYPES[self.dtype]
        if dtype == BOOL:
            return random.random(count) < random.choice([0.1, 0.5, 0.9])
        if self.content == "poison":
            return cast(random.integers(64, 128, count), dtype)
        small = cast(random.integers(0 if dtype.kind == "u" else -4, 5, count), dtype)
        if self.content == "small":
            return small
        if is_float(dtype):
            wild = cast(
                random.standard_normal(count) * 10.0 ** random.integers(-2, 4, count), dtype
            )
            special = cast(random.choice(SPECIAL_FLOATS, count), dtype)
        else:
            wild = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
            special = random.choice(
                np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), count
            )
        draw = random.random(count)
        return np.where(draw < 0.05, special, np.where(draw < 0.3, small, wild))


@dataclasses.dataclass(frozen=True)
class SameAs:
    """A read-only argument that is the very array behind an `Out`."""

    name: str


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number for a parameter of a dtype, or one that is passed as an array of no axes."""

    value: object
    annotation: str
    stored: str | None = None

    def given(self):
        return self.value if self.stored is None else cast(self.value, DTYPES[self.stored])

    def received(self):
        dtype = DTYPES.get(self.annotation.removeprefix("tile."))
        if self.annotation.startswith("tile."):
            return Tile(self.given()).astype(dtype)
        return eval(self.annotation)(self.given())


@dataclasses.dataclass(frozen=True)
class Ragged:
    """How every `Out` is cut: into segments of its rows, and those into pieces of `size`."""

    offsets: tuple
    dtype: str
    rows: int
    size: int | None

    def pieces(self):
        """The segment, its bounds and the piece's number in it, by a slot that tells it apart."""
        found = {}
        for segment, (start, stop) in enumerate(itertools.pairwise(self.offsets)):
            for number, origin in enumerate(range(start, stop, self.size or self.rows)):
                slot = segment + (origin // self.size if self.size else 0)
                found[slot] = segment, start, stop, number
        return found


def _aligned(values):
    raw = np.empty(values.nbytes + ALIGNMENT, np.uint8)
    buffer = raw[-raw.ctypes.data % ALIGNMENT :][: values.nbytes].view(values.dtype)
    buffer[:] = values
    return buffer


@dataclasses.dataclass(frozen=True)
class Case:
    source: str
    arguments: dict
    grid: tuple
    options: dict
    target: str
    schedule: str = "late"
    groups: dict = dataclasses.field(default_factory=dict)
    """The parameters that are lists or tuples, each with one of its members' names."""
    ragged: Ragged | None = None

    def reproduction(self):
        """A script, to run with `tests` on the path."""
        arguments = "".join(f"    {name!r}: {value!r},\n" for name, value in self.arguments.items())
        rest = ", ".join(map(repr, dataclasses.astuple(self)[2:6]))
        rest += f", {self.groups}, {self.ragged}" * bool(self.groups or self.ragged)
        return (
            f'from fuzz.cases import *\n\nsource = """\\\n{self.source}"""\n'
            f"arguments = {{\n{arguments}}}\nCase(source, arguments, {rest}).check()\n"
        )

    def _function(self, module):
        file = f"<kernel {hashlib.sha1(self.source.encode()).hexdigest()[:12]}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        scope = {"tile": module, "np": np if module is tile else module, "typing": typing}
        exec(compile(self.source, file, "exec"), scope)
        return scope["kernel"]

    def _grouped(self, values, make_list):
        """A value for each parameter, from one for each of `arguments`."""
        values = dict(values)
        for group, names in self.groups.items():
            make = make_list if type(names) is list else collections.namedtuple(group, names)._make
            values[group] = make([values.pop(name) for name in names])
        return values

    def _scalars(self):
        return {name: a for name, a in self.arguments.items() if isinstance(a, Scalar)}

    def _arrays(self):
        return {name: a for name, a in self.arguments.items() if isinstance(a, Array)}

    def _aliases(self):
        return {name: a.name for name, a in self.arguments.items() if isinstance(a, SameAs)}

    def expected(self):
        """For each array: its whole buffer after the launch, and the slack of each element."""
        kernel, buffers, views = self._function(language), {}, {}
        with np.errstate(all="ignore"):
            for name, array in self._arrays().items():
                buffer, data = array.build()
                slacks, slack = array.build(np.zeros(len(buffer)))
                buffers[name], views[name] = (buffer, slacks), (data, slack, array.piece)
            views |= {name: (*views[out][:2], None) for name, out in self._aliases().items()}
            scalars = {name: scalar.received() for name, scalar in self._scalars().items()}
            for block in np.ndindex(self.grid):
                if self.ragged and block[0] not in self.ragged.pieces():
                    continue
                enter_block(block, self.grid, self.options["precise"])
                pieces = {name: block_view(*v, block, self.ragged) for name, v in views.items()}
                kernel(**self._grouped(self.arguments | scalars | pieces, ViewList))
        return buffers

    def prepared(self):
        """The kernel, fresh arguments for it, and their buffers."""
        kernel, buffers = tile.entry(**self.options)(self._function(tile)), {}
        with np.errstate(all="ignore"):
            arguments = self.arguments | {name: s.given() for name, s in self._scalars().items()}
        offsets = self.ragged and np.array(self.ragged.offsets, DTYPES[self.ragged.dtype])
        for name, array in self._arrays().items():
            with np.errstate(all="ignore"):
                buffers[name], view = array.build()
            if array.is_address:
                buffers[name] = tile.device.asarray(buffers[name])
                view = buffers[name][array.offset :].ptr
            is_out = array.piece is not None
            arguments[name] = tile.partition(view, array.piece, offsets=offsets) if is_out else view
            arguments |= {alias: view for alias, out in self._aliases().items() if out == name}
        has_out = any(array.piece is not None for array in self._arrays().values())
        return kernel if has_out else kernel[self.grid], self._grouped(arguments, list), buffers

    def check(self, *, assemble=False):
        """Compare `cpu`, and then `sim` or `cuda`, with the model."""
        expected = self.expected()
        on_gpu = os.environ.get("TILEDSL_DEVICE") == "cuda"
        kernel = self.prepared()[0]
        for device in ("cpu", "cuda" if on_gpu else "sim"):
            settings = {"TILEDSL_DEVICE": device, "TILEDSL_SIM_SCHEDULE": self.schedule}
            settings["TILEDSL_TARGET"] = _gpu_target(self.target) if on_gpu else self.target
            with mock.patch.dict(os.environ, settings):
                _, arguments, buffers = self.prepared()
                kernel(**arguments)
            for name, buffer in buffers.items():
                buffer = buffer.numpy() if isinstance(buffer, tile.Array) else buffer
                _compare(device, name, buffer, *expected[name])
        if assemble and not on_gpu:
            # The simulator's variant has line information, so this one is already compiled.
            compiled = kernel.options(line_info=True).compile(**arguments, target=self.target)
            assert compiled.cubin


def _gpu_target(target):
    """A GPU runs the PTX of these older targets. Otherwise it takes its own."""
    return target if target in ("sm_75", "sm_80") else ""


def _compare(device, name, actual, expected, slack):
    with np.errstate(all="ignore"):
        agrees = (actual == expected) | np.isinf(slack)
        if is_float(actual.dtype):
            actual, expected = cast(actual, F64), cast(expected, F64)
            agrees |= (np.abs(actual - expected) <= slack) | np.isnan(actual) & np.isnan(expected)
    if not agrees.all():
        wrong = np.flatnonzero(~agrees)
        raise AssertionError(
            f"{device} differs from the model\nin {len(wrong)} places of the buffer of `{name}`:"
            f" at {wrong[:8]} it has {actual[wrong[:8]].tolist()},"
            f" not {expected[wrong[:8]].tolist()}"
        )


def fault_of(case, *, assemble=False):
    try:
        case.check(assemble=assemble)
    except Exception as error:
        return error
    return None


def signature(error):
    """What failures with one cause are likely to share."""
    message = getattr(error, "message", str(error)).partition("\n")[0]
    place = traceback.extract_tb(error.__traceback__)[-1].name
    general = re.sub(r"`.*?`|<.*?>|\(.*?\)|\w*\d\w*", "_", message)
    return f"{type(error).__name__} in {place}: {general[:90]}"


def shrunk(case, fault, *, assemble=False):
    """The case without the statements, options and arguments that its fault does not need."""

    def still_fails(**changes):
        smaller = dataclasses.replace(case, **changes)
        error = fault_of(smaller, assemble=assemble)
        return smaller if error and signature(error) == signature(fault) else case

    def depth(line):
        return len(line) - len(line.lstrip()) if "else:" not in line else math.inf

    for start in range(case.source.count("\n") - 1, 0, -1):
        lines, end = case.source.splitlines(True), start + 1
        while end < len(lines) and depth(lines[end]) > depth(lines[start]):
            end += 1
        # Without the lines that use its counter, a `while` would never end.
        is_vital = re.search(r"if not c\d| = c\d", lines[start]) or "if not c" in lines[start - 1]
        if not is_vital:
            case = still_fails(source="".join(lines[:start] + lines[end:]))
    for option in case.options.keys() - {"precise"}:
        case = still_fails(options={k: v for k, v in case.options.items() if k != option})
    header, body = case.source.split("\n", 1)
    definition, groups = ast.parse(f"{header} ..."), case.groups
    declared, used = definition.body[0].args, set(re.findall(r"\w+", body))
    declared.args = [each for each in declared.args if each.arg in used]
    used = {each.arg for each in declared.args}
    for group in reversed(case.groups):
        used |= set(groups[group]) if group in used else set()
    return still_fails(
        source=f"{ast.unparse(definition).splitlines()[0]}\n{body}",
        arguments={name: a for name, a in case.arguments.items() if name in used},
        groups={name: members for name, members in groups.items() if name in used},
    )
