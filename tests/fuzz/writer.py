"""Writes random kernels, a statement at a time, by the rules registered with `@rule`.

The model evaluates each statement as it is written, so rules can see the dtype and shape of
every variable, and need not work out those of their results.
"""

import contextlib
import dataclasses
import itertools
import math

import numpy as np
from fuzz.cases import Array, Case, Ragged, Scalar
from fuzz.model_numbers import (
    DTYPES,
    FLOATS,
    FP8,
    INTEGERS,
    NAMES,
    STORAGE,
    Undefined,
    is_float,
    level,
)
from fuzz.model_tiles import Tile, language
from fuzz.model_views import ViewList, block_view, enter_block

TARGETS = ["sm_90a"] * 6 + ["sm_80"] * 3 + ["sm_75", "sm_86", "sm_89", "sm_100", "sm_120"]
GRIDS = [(), (), (), (2,), (3,), (2, 2), (1, 2), (3, 1), (2, 1, 2)]
SIZES = [1, 2, 3, 4, 5, 7, 8, 8, 12, 16, 16, 24, 32, 32, 33, 64, 64, 96, 100, 128, 256, 768, 1000]
COMMON_DTYPES = [name for name in DTYPES if name not in STORAGE]
COMMON_DTYPES += ["f32", "f32", "f32", "i32", "i32", "f16", "bf16"]
MAX_DEPTH = 3
BOOL, INTEGER, FLOAT = 0, 1, 2

RULES = []


def rule(weight):
    """Register `function(writer)`. It may raise `Undefined` where it does not apply."""

    def register(function):
        RULES.extend([function] * weight)
        return function

    return register


def require(condition):
    if not condition:
        raise Undefined("the rule does not apply")


class Variable(str):
    """The name of a tile, with the form that it has."""

    def __new__(cls, name, sample):
        self = super().__new__(cls, name)
        self.shape, self.ndim, self.dtype = sample.shape, sample.ndim, NAMES[sample.dtype]
        self.level, self.size = level(sample.dtype), math.prod(sample.shape)
        self.is_exact = np.mean((sample.slack > 0) & sample.present) < 0.2
        return self


class Writer:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        self.grid, self.target = self.pick(GRIDS), self.pick(TARGETS)
        self.options = {"precise": self.chance(0.5)}
        if self.chance(0.5):
            self.options["num_warps"] = self.pick([1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 13, 16])
        # TMA and wgmma need so much to be just right that chance alone seldom gets there.
        self.suits_hopper = self.chance(0.2)
        if self.suits_hopper:
            self.target = "sm_90a"
            if "num_warps" in self.options:
                self.options["num_warps"] = self.pick([4, 8, 8, 12, 16])
        if self.chance(0.4):
            self.options["stages"] = random.randint(1, 5)
        # Compile time follows the elements that a thread holds.
        self.most_elements = self.options.get("num_warps", 4) * self.pick([32, 128, 256, 1024])
        if self.chance(0.03):  # Large enough to go through shared memory in several rounds.
            self.most_elements = min(self.options.get("num_warps", 16) * 2048, 1 << 15)
        self.parameters, self.arguments, self.lines = {}, {}, []
        self.tiles, self.numbers, self.writable = [], [], []
        self.own_views = []
        """Writable views that no other block touches."""
        self.jumps, self.result = [], None
        """The loop jumps allowed here, and a variable of the form that `return` has to give."""
        self.samples, self.depth, self.names = {"tile": language, "np": language}, 0, 0
        self.groups, self.ragged, self.slot = {}, None, None
        if self.chance(0.15):
            self.make_ragged()
        enter_block((0,) * len(self.grid), self.grid, self.options["precise"])

    def make_ragged(self):
        """Every `Out` will have these offsets. A slot stands in for the first block id."""
        size = self.pick([64, 64, 128] if self.suits_hopper else [None, 1, 2, 3, 8, 16, 32, 64])
        unit = size or 20
        lengths = [self.pick([0, unit, self.random.randint(1, 2 * unit)]) for _ in range(3)]
        lengths = self.shuffled([*lengths[: self.pick([0, 1, 2, 3])], self.random.randint(1, unit)])
        offsets = tuple(itertools.accumulate(lengths, initial=self.pick([0, 0, 3])))
        dtypes = [name for name in INTEGERS if np.iinfo(DTYPES[name]).max >= offsets[-1]]
        self.ragged = Ragged(offsets, self.pick(dtypes), offsets[-1] + self.pick([0, 0, 5]), size)
        self.grid = (max(self.ragged.pieces()) + 1, *self.grid[1:2])
        first = self.out("i64", (size, *[1] * len(self.grid[1:])))
        self.slot = f"{first}.segment" + f" + {first}.origin[0] // {size}" * bool(size)
        self.numbers += [f"{first}.segment", f"{first}.segment_range[{self.pick([0, 1])}] % 4"]
        if size:
            self.write(f"{first}.store({first}.segment_range[1] * 100 + {first}.segment)")

    def chance(self, probability):
        return self.random.randrange(100) >= 100 - 100 * probability

    def shuffled(self, items):
        return tuple(self.random.sample(list(items), len(items)))

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def write(self, line):
        self.lines.append("    " * (self.depth + 1) + line)

    def sample(self, expression):
        return eval(expression, self.samples)

    def assign(self, expression, *names):
        """Write an assignment, by default to a new name, and offer its tiles to later rules."""
        value = self.sample(expression)
        if getattr(value, "twin", None) is not None:  # The model has twins only inside a formula.
            expression, value = f"({expression}).astype(tile.f32)", value.astype(value.dtype)
        values = value if isinstance(value, tuple) else (value,)
        names, variables = names or [self.name("t") for _ in values], []
        self.write(f"{', '.join(names)} = {expression}")
        for name, sample in zip(names, values):
            self.samples[name] = sample
            if isinstance(sample, Tile):
                require(not np.isinf(sample.slack).all())
                variables.append(Variable(name, sample))
        self.tiles += variables
        return variables[0] if variables else names[0]

    @contextlib.contextmanager
    def block(self, header, *, is_leaf=False, **settings):
        """Variables that are first set in a block end with it, and so do `settings`."""
        require(is_leaf or self.depth < MAX_DEPTH)
        self.write(header)
        outer = {name: getattr(self, name)[:] for name in ("tiles", "numbers", "own_views")}
        outer |= {name: getattr(self, name) for name in ("depth", *settings)}
        length = len(self.lines)
        vars(self).update(settings, depth=self.depth + 1)
        yield
        if len(self.lines) == length:
            self.write("pass")
        vars(self).update(outer)

    def statements(self, count):
        for _ in range(count):
            any(self.attempt(self.pick(RULES)) for _ in range(4))

    def attempt(self, function):
        before = {k: v.copy() if isinstance(v, list | dict) else v for k, v in vars(self).items()}
        try:
            function(self)
        except Undefined:
            vars(self).update(before)
            return False
        return True

    def dtype(self):
        return self.pick(COMMON_DTYPES)

    def array_dtype(self):
        return self.pick(FP8) if self.chance(0.12) else self.dtype()

    def shape(self, rank=None):
        sizes = []
        for _ in range(self.pick([1, 2, 2, 2, 1, 3, 3, 4, 0]) if rank is None else rank):
            sizes.append(
                self.pick([s for s in SIZES if s * math.prod(sizes) <= self.most_elements])
            )
        sizes, first = self.shuffled(sizes), self.ragged and self.ragged.size
        if sizes and first and first * math.prod(sizes[1:]) <= self.most_elements:
            return (first, *sizes[1:]) if self.chance(0.6) else sizes
        return sizes

    def extent(self, size, count):
        """The length of an axis that makes `count` tiles of `size`."""
        short = self.pick(
            [0, 0, self.random.randrange(size), 8 * self.random.randrange(size // 8 or 1)]
        )
        return size * count - short

    def literal(self, dtype):
        if dtype == "bool":
            return self.pick(["True", "False"])
        signed = [] if dtype.startswith("u") else ["(-1)", "(-3)"]
        fractions = ["0.5", "(-1.5)", "0.1"] if is_float(DTYPES[dtype]) else []
        return self.pick(["0", "1", "2", "3", "7", "100", *signed, *fractions])

    def scalar_parameter(self, annotation, value, *, is_on_host=False):
        name, stored = self.name("p"), None
        if not is_on_host and self.chance(0.15):
            stored = annotation.removeprefix("tile.")
            if annotation == "int":
                stored = self.pick(["i64", *["i8", "i32", "u32"] * (0 <= value < 128)])
            elif stored in ("float", *FLOATS):
                stored = self.pick(FLOATS if abs(value) < 100 else ["f32", "f64"])
        scalar = Scalar(value, annotation, stored)
        self.parameters[name], self.samples[name] = annotation, scalar.received()
        self.arguments[name] = scalar if stored or "." in annotation else value
        return name

    def array(self, role, dtype, shape, piece=None, *, content=None, is_tidy=None):
        """A new parameter. A tidy one has dense rows that start on multiples of 16 bytes."""
        name, axes = self.name("x" if role == "Tensor" else role[0].lower()), range(len(shape))
        order = self.shuffled(axes) if self.chance(0.3) else tuple(axes)
        steps, row_multiple, offset = (1,) * len(shape), 16 // DTYPES[dtype].itemsize, 0
        if not (self.chance(0.5) if is_tidy is None else is_tidy):
            choices = [1] * 6 + [2, -1, -1, -3] + [0] * (role == "Tensor")
            steps = tuple(self.pick(choices) for _ in axes)
            row_multiple, offset = self.pick([1, 1, 2, 4]), self.pick([0, 0, 1, 2, 3, 4])
        content = content or (
            "poison" if role != "Tensor" else self.pick(["small", "small", "wild"])
        )
        seed = self.random.randrange(1000)
        array = Array(dtype, shape, content, seed, order, steps, row_multiple, offset, piece)
        self.parameters[name], self.arguments[name] = f"tile.{role}", array
        block = (min(self.ragged.pieces()),) if self.ragged else ()
        self.samples[name] = block_view(
            array.build()[1], np.zeros(shape), piece, block, self.ragged
        )
        return name

    def list_of(self, role, dtype, shapes, **details):
        """A new parameter that is a list of arrays."""
        details.setdefault("is_tidy", self.pick([True, None]))
        members = [self.array(role, dtype, shape, **details) for shape in shapes]
        name = self.name("l")
        for member in members:
            del self.parameters[member]
        self.parameters[name], self.groups[name] = f"list[tile.{role}]", members
        self.samples[name] = ViewList(self.samples[member] for member in members)
        return name

    def pointer(self, dtype, size, content):
        name = self.array("Mut", dtype, (size,), content=content, is_tidy=True)
        self.parameters[name] = f"tile.Pointer[tile.{dtype}]"
        return name

    def view_of_memory(self, dtype, size, content, offset, sizes):
        """An expression for a view, with the shape and strides in `sizes`, of new memory."""
        name = self.pointer(dtype, size, content)
        if self.chance(0.7):
            return f"tile.view({name} + {offset}, {sizes})"
        self.parameters[name] = "int"
        self.arguments[name] = dataclasses.replace(self.arguments[name], is_address=True)
        return f"tile.view({name}, {sizes}, dtype=tile.{dtype})"

    def input(self, dtype, shape, **details):
        """An expression for a new view to read: a parameter, one of a list, or a pointer's."""
        if shape and self.chance(0.08):
            others = [self.pick([shape, tuple(n // 2 + 3 for n in shape)]) for _ in range(2)]
            shapes = self.shuffled([shape, *others[: self.pick([0, 1, 2])]])
            index = self.index(len(shapes)) + self.pick(["", "", " - 1"])
            return f"{self.list_of('Tensor', dtype, shapes, **details)}[{index}]"
        if not (shape and all(shape) and self.chance(0.1)):
            return self.array("Tensor", dtype, shape, **details)
        strides, size, multiple = [0] * len(shape), 1, self.pick([1, 16, 16])
        for axis in self.shuffled(range(len(shape))):
            strides[axis], size = size, size * shape[axis]
            size += -size % multiple
        offset = self.pick([0, 0, 16, 1, 3])

        def given(number):
            return self.scalar_parameter("int", number) if self.chance(0.4) else number

        lists = [shape, strides][: self.pick([1, 2, 2])]
        listed = ", ".join(f"({''.join(f'{given(n)}, ' for n in sizes)})" for sizes in lists)
        content = details.get("content", "small")
        return self.view_of_memory(dtype, size + offset, content, given(offset), listed)

    def out(self, dtype, piece, **details):
        """A new `Out` on the kernel's grid. Its piece gains leading axes if the grid has more."""
        piece = (1,) * (len(self.grid) - len(piece)) + piece
        counts = self.grid + (1,) * len(piece)
        shape = tuple(self.extent(size or 1, count) for size, count in zip(piece, counts))
        if self.ragged:
            require(piece[0] == self.ragged.size)
            shape = (self.ragged.rows, *shape[1:])
        return self.array("Out", dtype.replace("tf32", "f32"), shape, piece, **details)

    def number(self):
        """An expression for a small integer that is known only at run time."""
        if self.numbers and self.chance(0.7):
            return self.pick(self.numbers[-3:])
        if self.chance(0.5):
            return f"tile.block_id({self.random.randrange(len(self.grid) or 1)})"
        return self.scalar_parameter("int", self.pick([0, 1, 1, 2, 3, -1]))

    def step(self):
        return self.scalar_parameter("int", self.pick([1, 2, 3]))

    def far_number(self):
        """An integer parameter that wraps to something small in a narrow dtype, or in a product."""
        power = self.pick([7, 8, 16, 31, 32, 56, 58, 59, 60, 61, 62])
        return self.scalar_parameter("int", self.pick([1, 1, -1]) * 2**power + self.pick([0, 1]))

    def index(self, count):
        """A tile index, which is most often one of the first `count`."""
        if self.chance(0.4):
            return str(self.random.randrange(count))
        if self.chance(0.05):
            return self.far_number()
        return f"{self.number()} % {count}" if self.chance(0.8) else self.number()

    def tiled(self, shape, dtype, **details):
        """A partition of a new input, and an index into it."""
        counts = [self.pick([1, 1, 2, 3]) for _ in shape]
        extents = tuple(
            0 if self.chance(0.01) else self.extent(*pair) for pair in zip(shape, counts)
        )
        index = "".join(f"{self.index(count)}, " for count in counts)
        return f"{self.input(dtype, extents, **details)}.partition({shape})", f"({index})"

    def pad(self, dtype):
        return f", pad={self.literal(dtype)}" if self.chance(0.25) else ""

    def load(self, shape, dtype, **details):
        if dtype == "tf32":
            return self.assign(f"{self.load(shape, 'f32', **details)}.astype(tile.tf32)")
        partition, index = self.tiled(shape, dtype, **details)
        return self.assign(f"{partition}.load({index}{self.pad(dtype)})")

    def tile(self, wanted=lambda t: True):
        """A variable that is `wanted` and has arithmetic."""
        return self.any_tile(lambda t: t.dtype not in STORAGE and wanted(t))

    def any_tile(self, wanted=lambda t: True):
        """A variable that is `wanted`, most often a recent one."""
        found = [
            t for t in self.tiles if t.is_exact and t.size <= 4 * self.most_elements and wanted(t)
        ]
        if not found:
            found = [self.load(self.shape(), self.array_dtype())]
            require(wanted(found[0]))
        return self.pick(found[-2:] if self.chance(0.7) else found)

    def tile_of(self, shape, dtype, **details):
        """An expression of this form: an old variable if one has the shape, or a new load."""
        found = [t for t in self.tiles if t.shape == shape and t.is_exact]
        if not found or self.chance(0.2):
            return self.load(shape, dtype, **details)
        t = self.pick(found[-3:])
        return t if t.dtype == dtype else f"{t}.astype(tile.{dtype})"

    def keep(self, t):
        """Store a variable to a new `Out`, so that it is compared."""
        if self.ragged and (t.ndim < len(self.grid) or t.shape[0] != self.ragged.size):
            dtype, blocks = t.dtype.replace("tf32", "f32"), self.block_ids()
            view = f"{self.array('Mut', dtype, (*self.grid, 1, *t.shape))}[{blocks}:]"
            self.write(f"{view}.partition({(1, *t.shape)}).store({(0,) * (t.ndim + 1)}, {t})")
        else:
            self.write(f"{self.out(t.dtype, t.shape)}.store({t})")

    def block_ids(self):
        return "".join(f"tile.block_id({axis}), " for axis in range(len(self.grid)))

    def keep_unread(self, start=0):
        """Store the variables from `start` on that nothing reads."""
        for t in self.tiles[start:]:
            words = " ".join(line.split(" = ")[-1] for line in self.lines)
            if t not in "".join(c if c.isalnum() else " " for c in words).split():
                self.keep(t)

    def pass_in_a_tuple(self):
        """Some parameters become the members of a new one, which the kernel first unpacks."""
        name, members = self.name("g"), self.shuffled(self.parameters)[: self.random.randint(1, 4)]
        roles = [self.parameters.pop(member) for member in members]
        annotation, values = f"tuple[{', '.join(roles)}]", name
        if self.chance(0.4):
            fields = ", ".join(f"({member!r}, {role})" for member, role in zip(members, roles))
            annotation = f"typing.NamedTuple('Record', [{fields}])"
            values = "".join(f"{name}.{member}, " for member in members)
        elif len(set(roles)) == 1:
            annotation = f"tuple[{roles[0]}, ...]"
        self.parameters[name], self.groups[name] = annotation, members
        self.lines.insert(0, f"    {', '.join(members)}, = {values}")

    def case(self):
        while self.parameters and self.chance(0.2):
            self.pass_in_a_tuple()
        parameters = ", ".join(f"{name}: {role}" for name, role in self.parameters.items())
        source = "\n".join([f"def kernel({parameters}):", *self.lines, ""])
        source = source.replace("tile.block_id(0)", f"({self.slot})") if self.ragged else source
        schedule = self.pick(["late", "early", str(self.random.randrange(100))])
        launch = self.grid, self.options, self.target, schedule
        return Case(source, self.arguments, *launch, self.groups, self.ragged)


def partner(w, t, dtype=None):
    """A tile that broadcasts with `t`."""
    shape = tuple(1 if w.chance(0.25) else size for size in t.shape)
    shape = shape[w.random.randint(0, t.ndim) :] if w.chance(0.25) else shape
    return w.tile_of(shape, dtype or (t.dtype if w.chance(0.7) else w.dtype()))


def narrowed(w, view, extents, rank):
    """`view` with its axes reordered, sliced, and all but `rank` of them indexed."""
    order = w.shuffled(range(len(extents)))
    if w.chance(0.4):
        view, extents = f"{view}.permute({order})", [extents[axis] for axis in order]

    def bounds(extent):
        start = w.pick(["", "", "1", "8", None]) or (w.number() if w.chance(0.3) else "")
        stop = w.pick(["", "", str(extent + 2), str(extent * 3 // 4)])
        stop = f"{extent} - {w.number()}" if w.chance(0.2) else stop
        if w.chance(0.8):
            return f"{start}:{stop}"
        if w.chance(0.3):
            return f"{stop}:{start}:{w.pick([-1, -1, -2])}"
        return f"{start}:{stop}:{w.pick([1, 2, 2, 3]) if w.chance(0.7) else w.step()}"

    items = [bounds(n) if a in order[:rank] else w.index(n) for a, n in enumerate(extents)]
    return f"{view}[{', '.join(items)}]"


def own_view(w, dtype, extents, content=None):
    """A new variable for a block's own part of a `Mut` or of a pointer's memory, or for a slab."""
    blocks, shape = w.block_ids(), (*w.grid, *extents)
    if w.chance(0.2):
        view = f"{w.view_of_memory(dtype, math.prod(shape), content, 0, shape)}[{blocks}:]"
    elif w.grid and w.chance(0.2):
        shapes = [(*w.grid[1:], *extents)] * w.grid[0]
        others = blocks.partition(" ")[2]
        view = f"{w.list_of('Mut', dtype, shapes, content=content)}[tile.block_id(0)][{others}:]"
    elif w.ragged or w.chance(0.5):
        view = f"{w.array('Mut', dtype, shape, content=content)}[{blocks}:]"
    else:
        piece = (1,) * len(w.grid) + (None,) * len(extents)
        view = f"{w.array('Out', dtype, shape, piece, content=content)}[{'0, ' * len(w.grid)}:]"
    view = narrowed(w, view, extents, len(extents)) if w.chance(0.3) else view
    w.own_views.append(w.assign(view, w.name("v")))
    return w.own_views[-1]
