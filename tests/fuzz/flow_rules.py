"""Rules for Python numbers, branches, loops, jumps, functions and asserts."""

import contextlib

from fuzz.writer import BOOL, partner, require, rule


@rule(2)
def number(w):
    templates = ["{} + {}", "{} - {}", "{} * {}", "min({}, {})", "max({}, {})"]
    templates += ["({} - {}) // 2", "({} - 2 * ({})) % 3", "abs({} - {})"]
    w.numbers.append(w.assign(w.pick(templates).format(w.number(), w.number()), w.name("n")))


@rule(2)
def large_number(w):
    """Integers near the limits of i32, which the compiler must not narrow."""
    limit = w.pick([1 << 31, -(1 << 31), 1 << 32, 1 << 30]) + w.random.randint(-3, 3)
    large = w.pick([f"({limit})", w.scalar_parameter("int", limit)])
    value = f"({large} {w.pick('+-*')} {w.number()} % 4)"
    use = w.pick(["tile", "index", "loop"])
    if use == "tile":
        row = f"(tile.iota({w.pick([3, 8, 40])}) {w.pick('+-*')} {value})"
        w.assign(f"{row} {w.pick(['// 3', '% 1000', '< 5', '* 2', '+ 1'])}")
    elif use == "index":
        view, size = w.array("Tensor", w.dtype(), (9,)), w.pick([1, 2, 4])
        index = w.pick([value, f"{value} - {large}", f"{value} % 3"])
        w.assign(f"{view}.partition(({size},)).load(({index},), pad=1)")
    else:
        total, index = w.assign("tile.iota(2)"), w.name("i")
        with w.block(
            f"for {index} in range({value}, {value} + 4, {w.pick([1, 3, 1 << 30])}):", jumps=[]
        ):
            w.write(f"{total} = {total} + {index}")
        w.assign(total)


@rule(1)
def long_steps(w):
    """The step past the end wraps."""
    sign, total, index = w.pick([1, -1]), w.assign("tile.iota(2)"), w.name("i")
    stop, step = (sign * n for n in (2**63 - w.pick([1, 5]), 2**62 + w.pick([0, 2**61])))
    stop, step = (w.pick([f"({n})", w.scalar_parameter("int", n)]) for n in (stop, step))
    with w.block(f"for {index} in range({w.number()}, {stop}, {step}):", jumps=[]):
        w.write(f"{total} = {total} + {index} % 7")
    w.assign(total)


def condition(w):
    if w.chance(0.25):
        t = w.tile(lambda t: t.level != BOOL)
        text = f"tile.max({t}.fill(0)) > 3"
        bool(w.sample(text))
        return text
    text = f"{w.number()} {w.pick(['<', '==', '!=', '>='])} {w.random.randint(0, 2)}"
    return f"{text} {w.pick(['and', 'or', 'and not'])} {w.number()} > 0" if w.chance(0.2) else text


@rule(4)
def branch(w):
    t, name, test = w.tile(), w.name("t"), condition(w)
    has_else = w.chance(0.6)
    if not has_else:
        w.write(f"{name} = {t}")
    for header in (f"if {test}:", "else:")[: 1 + has_else]:
        with w.block(header):
            known = len(w.tiles)
            w.statements(w.random.randint(0, 2))
            result = w.assign(w.tile_of(t.shape, t.dtype), name)
            w.tiles.pop()
            w.keep_unread(known)
    w.tiles.append(result)


@rule(6)
def loop(w):
    firsts = [w.tile() for _ in range(w.random.randint(1, 2))]
    # Only gaps that are the same in every trip may be carried, so none come from another carry.
    steady = [partner(w, t, t.dtype) if w.chance(0.3) else None for t in firsts]
    carried = [w.assign(t) for t in firsts]
    stop, index = f"{w.number()} % 4", w.name("i")
    ranges = ["3", "0", stop, f"{stop} + 1", f"1, {stop} + 3, 2", f"{stop}, -1, -1", "4, 0, -3"]
    ranges.append(f"{stop}, 2, {w.number()} % 2 * 2 - 1")
    with w.block(f"for {index} in range({w.pick(ranges)}):", jumps=[]):
        w.samples[index], known = 0, len(w.tiles)
        w.numbers.append(index)
        w.statements(w.random.randint(0, 3))
        for t, outer in zip(carried, steady):
            term = outer or f"{w.tile_of(t.shape, t.dtype)}.fill({w.literal(t.dtype)})"
            templates = ["{0} + {1}", "tile.maximum({0}, {1})", "{1}.broadcast({2})"]
            w.write(f"{t} = {w.pick(templates).format(t, term, t.shape)}")
        w.keep_unread(known)
    for t in carried:
        w.assign(t)


def returned(w):
    """What `return` gives here. It may be in a loop, whose gaps cannot leave it."""
    if w.result is None:
        return ""
    t = w.tile_of(w.result.shape, w.result.dtype)
    return f" {t}.fill({w.literal(w.result.dtype)}), {w.number()}"


@rule(3)
def jump(w, test=None, before=None):
    require(w.tiles)
    test, shape = test or condition(w), w.pick(["plain"] * 4 + ["else", "nested", "both"])

    def leave():
        word, known = w.pick([*w.jumps, *w.jumps, "return"]), len(w.tiles)
        if before:
            before()
        if w.chance(0.3):
            w.keep(w.any_tile())
        value = returned(w) if word == "return" else ""
        w.keep_unread(known + bool(value))
        w.write(word + value)

    with w.block(f"if {test}:", is_leaf=True):
        if shape == "nested":
            with w.block(f"if {condition(w)}:", is_leaf=True):
                leave()
        elif shape != "else":
            leave()
    if shape in ("else", "both"):
        other = f"elif {w.number()} % 3 == 1:" if shape == "both" else "else:"
        with w.block(other, is_leaf=True):
            leave()
    if shape == "plain" and w.chance(0.3):
        w.write(f"assert not ({test})")


@contextlib.contextmanager
def counting(w, bounds, *, may_unroll=False):
    """A loop of any kind that may jump. It gives a number that runs over `range(*bounds)`."""
    (start, stop, step), index, jumps = bounds, w.name("i"), ["break", "continue"]
    kind = w.pick(["for", "for", "while", "endless", *["static", "tuple"] * may_unroll])
    if kind == "for":
        header = f"for {index} in range({start}, {stop}, {step}):"
    elif kind in ("static", "tuple"):
        items = f"tile.static_range({w.random.randint(0, 3)})"
        header = f"for {index} in {items if kind == 'static' else f'(1, {w.number()})'}:"
    else:
        counter = w.assign(str(start), w.name("c"))
        goes_on = f"{counter} {'<' if step > 0 else '>'} {stop}"
        header = f"while {goes_on if kind == 'while' else True}:"
    with w.block(header, jumps=jumps):
        if kind == "endless":
            with w.block(f"if not {goes_on}:", is_leaf=True):
                w.write("break")
        if kind in ("while", "endless"):
            w.write(f"{index}, {counter} = {counter}, {counter} + {step}")
        w.samples[index] = 0
        is_unrolled = kind in ("static", "tuple")
        # A constant could become a negative index, which is refused.
        shift = f"{index} + {w.scalar_parameter('int', 0)}" if is_unrolled else None
        w.numbers.append(w.assign(shift, w.name("n")) if shift else index)
        yield index


@rule(8)
def jumping_loop(w):
    carried = [w.assign(w.tile()) for _ in range(w.random.randint(1, 2))]
    carried = [w.assign(f"{t}.fill(1)", t) if w.chance(0.3) else t for t in carried]
    tally, stop = w.assign(w.number(), w.name("n")), f"{w.number()} % 4"
    bounds = w.pick([(0, 3, 1), (0, stop, 1), (stop, 4, 1), (stop, -1, -1), (1, 6, 2)])

    def update():
        t = w.pick(carried)
        term = f"{w.tile_of(t.shape, t.dtype)}.fill({w.literal(t.dtype)})"
        w.write(f"{t} = {w.pick(['{} + {}', 'tile.maximum({}, {})']).format(t, term)}")
        w.write(f"{tally} = ({tally} * 2 + {index}) % 5")

    def leave():
        test = f"{index} {w.pick(['==', '>', '% 2 =='])} {w.random.randint(0, 2)}"
        jump(w, test if w.chance(0.6) else None, update if w.chance(0.3) else None)

    with counting(w, bounds, may_unroll=True) as index:
        known = len(w.tiles)
        steps = [update, leave, lambda: w.statements(1), update, leave, lambda: jumping_loop(w)]
        for step in w.shuffled(steps[: w.random.randint(2, 6)]):
            w.attempt(lambda _, step=step: step())
        w.keep_unread(known)
    w.numbers.append(tally)
    for t in carried:
        w.assign(t if t.level == BOOL else f"{t} + abs({tally}) % 5")


@rule(4)
def function(w):
    require(w.depth <= 1)
    t, name, operand, count = w.tile(), w.name("f"), w.name("t"), w.name("n")
    with w.block(f"def {name}({operand}, {count}):", jumps=[], result=t):
        known, w.samples[count] = len(w.tiles), 0
        w.numbers.append(count)
        w.samples[operand] = w.samples[t]
        w.assign(operand)
        for _ in range(w.random.randint(1, 2)):
            w.attempt(w.pick([jumping_loop, jumping_loop, jump, lambda w: w.statements(1)]))
        last = f"{w.tile_of(t.shape, t.dtype)}, {w.number()}"
        w.keep_unread(known)
        w.write(f"return {last}")
    result = w.sample(last)
    w.samples[name] = lambda *_: result
    for _ in range(w.random.randint(1, 2)):
        names = w.name("t"), w.name("n")
        w.assign(f"{name}({w.tile_of(t.shape, t.dtype)}, {w.number()})", *names)
        w.keep(w.assign(f"tile.full((2,), {names[1]}, tile.i64)"))


@rule(1)
def passing_assert(w):
    t, number = w.tile(), w.number()
    tests = [f"{number} % 3 < 3", f"{t}.shape == {t.shape}", f"abs({number}) >= {number}"]
    tests.append(f"not tile.any({t}.fill(0) < {t}.fill(0)) or {number} == {number}")
    w.write(f"assert {w.pick(tests)}{w.pick(['', ', ' + repr('it holds')])}")
