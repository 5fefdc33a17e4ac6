"""Random Python programs on integers, whose every evaluation leaves a mark in memory.

A program is `program(mem, a, b, flag)`. `note` folds its calls into `mem[4]`, so the order and the
number of evaluations show in the result. Names come from a small pool, so they hide each other.
"""

from dataclasses import dataclass, field, replace

POOL = ["a", "b", "i", "j", "k"]
PRELUDE = """\
i, j, k = 11, 12, 13
def note(mem, tag, value):
    mem[4] = (mem[4] * 31 + tag + value) % 1000003
    return value
def mix(p, q=3, /, r=5, *rest, s=7, **named):
    return (p + 2 * q + 3 * r + 4 * sum(rest) + 5 * s + 6 * named.get("t", 0)) % 101
"""


@dataclass
class Scope:
    """What the code at one place may use."""

    assignable: list
    functions: list = field(default_factory=list)
    lists: list = field(default_factory=list)
    iterators: list = field(default_factory=list)
    walrus: list = field(default_factory=list)
    in_loop: bool = False
    depth: int = 0

    def inner(self, **changes):
        copies = {name: list(getattr(self, name)) for name in ("functions", "lists", "iterators")}
        return replace(self, **{"depth": self.depth + 1} | copies | changes)


def indented(lines):
    return ["    " + line for line in lines]


class Writer:
    def __init__(self, random):
        self.random, self.count = random, 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def fresh(self, prefix=""):
        self.count += 1
        return f"{prefix}{self.count}"

    def fill(self, template, scope, size, **names):
        """E is an integer, C a condition, S an iterable, L a list, F a function and X a name."""
        makers = {"E": self.integer, "C": self.condition, "S": self.iterable}
        makers |= {"L": self.sequence, "F": self.function, "X": lambda *_: self.pick(*POOL)}
        makers |= {key: lambda *_, text=text: text for key, text in names.items()}
        return "".join(makers[c](scope, size - 1) if c in makers else c for c in template)

    def integer(self, scope, size):
        if size <= 0 or self.random.random() < 0.15:
            return self.pick(*POOL, *POOL, "0", "1", "2", "7", "mem[1]")
        templates = [
            *["note(mem, T, E)"] * 4,
            *["F(E)"] * 3,
            *["(E + E)", "(E - E)", "(E * E % 89)", "(E // 3)", "(-E)", "mem[E % 4]"],
            *["(E if C else E)", "(E and E)", "(E or E)", "int(C)", "(E, E)[1]", "min(E, E)"],
            *["sum(S)", "sum(S, E)", "max([E, *S])", "len(L)", "[*S, E][0]"],
            *["mix(E, s=E, r=E)", "mix(E, *S, t=E)", "mix(s=E, *(E, E))", "mix(*[E, *S], s=E)"],
            *["mix(E, **dict(t=E, s=E))", "sum([f(E) for f in G])"],
        ]
        names = {"T": self.fresh()}
        if scope.walrus:
            templates += ["(W := E % 53)"] * 3
            names["W"] = self.pick(*scope.walrus)
        template = self.pick(*templates)
        if "G" in template:
            names["G"] = self.comprehension(replace(scope, walrus=[]), size, "[]", self.function)
        return self.fill(template, scope, size, **names)

    def condition(self, scope, size):
        templates = ["E < E", "E % 2 == 0", "E != E", "flag", "bool(E % 3)"]
        if size > 0:
            templates += ["E < E <= E", "E >= E != E < E", "not (C)", "(C) and (C)", "(C) or (C)"]
            templates += ["E in S", "E not in (E, E)", "(E, E) == (E, E)", "any(S)", "all(S)"]
            templates += ["flag is T", "(E < E) is not T", "isinstance(E, int)"]
        return self.fill(self.pick(*templates), scope, size, T=self.pick("True", "False"))

    def function(self, scope, size):
        if scope.functions and self.random.random() < 0.7:
            return self.pick(*scope.functions)
        p, q = self.random.sample(POOL, 2)
        default = self.pick("", f", {q}={q}", f", *, {q}={self.integer(scope, size - 1)}")
        return f"(lambda {p}{default}: {self.integer(replace(scope, walrus=[]), size)})"

    def sequence(self, scope, size):
        if scope.lists and self.random.random() < 0.4:
            return self.pick(*scope.lists)
        if size > 0 and self.random.random() < 0.6:
            return self.comprehension(scope, size, "[]", self.integer)
        return self.fill(self.pick("[E, E]", "[E]", "[1, 2, 3]", "[E, 0, E]"), scope, size)

    def iterable(self, scope, size):
        if scope.iterators and self.random.random() < 0.25:
            return self.pick(*scope.iterators)
        if size > 0 and self.random.random() < 0.5:
            return self.comprehension(scope, size, "()", self.integer)
        return self.fill(self.pick("L", "L", "(E, E)", "reversed(L)", "range(3)"), scope, size)

    def comprehension(self, scope, size, brackets, element):
        clauses, bound, plain = [], [], replace(scope, walrus=[])
        for _ in range(self.pick(1, 1, 1, 2)):
            x, y = self.random.sample(POOL, 2)
            if clauses:  # A name from the pool might be read before this clause sets it.
                x, y = self.fresh("n"), bound[0]
            template = self.pick(
                *["for A in S"] * 3,
                "for A in range(4) if A != 1",
                "for A, B in zip(S, S)",
                "for A, B in enumerate(S)",
            )
            clauses.append(self.fill(template, plain, size, A=x, B=y))
            bound += [x, y]
        inside = replace(scope, walrus=[name for name in scope.walrus if name not in bound])
        return f"{brackets[0]}{element(inside, size - 1)} {' '.join(clauses)}{brackets[1]}"

    def block(self, scope, length):
        return [line for _ in range(length) for line in self.statement(scope)]

    def statement(self, scope):
        kinds = [self.simple] * 6 + [self.declaration] * 2
        if scope.depth < 3:
            kinds += [self.branch, self.branch, self.loop, self.definition]
        return self.pick(*kinds)(scope)

    def simple(self, scope):
        template = self.pick(
            *["A = E % 97", "A += E % 5", "A = B = E % 97", "A, B = E % 97, E % 97", "A = 3"],
            *["mem[E % 4] = E % 97", "mem[E % 4] += E % 7", "A = mem[E % 4] = B = E % 97"],
            *["mem[A % 4], A, mem[A % 4] = E % 9, E % 9, E % 9", "A, *_, B = E % 9, *S, E % 9"],
            *["assert E > -10 ** 9", "assert E < 10 ** 9, f'{E}'", "assert -10 ** 9 < E < 10 ** 9"],
            *["print(f'{E:4d}|{E!r}|{X=}', E, sep='/')", "print(L, (E, 'x'), str(E))"],
            *["print('%s, ' % E + '{1}{0:3}'.format(E, E), bool(C))", "note(mem, 0, E)"],
        )
        a, b = (self.pick(*scope.assignable) for _ in range(2))
        if scope.lists and self.random.random() < 0.15:
            change = self.pick("V[0] = E % 97", "V[-1] += E % 7", "V.reverse()")
            return [self.fill(change, scope, 2, V=self.pick(*scope.lists))]
        return [self.fill(template, scope, 3, A=a, B=b)]

    def declaration(self, scope):
        """A name for a list, an iterator or a function, which lasts to the end of its block."""
        name, kind = self.fresh("v"), self.pick("lists", "iterators", "functions")
        if kind == "iterators" and self.random.random() < 0.7:
            lines = [f"{name} = {self.comprehension(scope, 2, '()', self.integer)}"]
        else:
            template = {"lists": "[*S] + L", "iterators": "reversed(L)", "functions": "F"}[kind]
            lines = [self.fill(f"{name} = {template}", scope, 3)]
        if kind == "lists" and self.random.random() < 0.3:
            change = self.pick("V += S", "V.extend(S)", "V.append(E % 97)", "V.insert(0, E % 97)")
            lines.append(self.fill(change, scope, 2, V=name))
        getattr(scope, kind).append(name)
        return lines

    def suite(self, scope, **changes):
        inner = scope.inner(**changes)
        return indented(self.block(inner, self.pick(1, 1, 2)))

    def branch(self, scope):
        lines = [self.fill("if C:", scope, 3), *self.suite(scope)]
        if self.random.random() < 0.4:
            jump = self.pick("return E", *["break", "continue"] * 2 * scope.in_loop)
            lines += indented([self.fill(jump, scope, 2)])
        return lines + (["else:", *self.suite(scope)] if self.random.random() < 0.4 else [])

    def loop(self, scope):
        head = self.pick(
            *["for A in range(E % 4):", "for A in S:", "for A, B in enumerate(S, E):"],
            *["for A in reversed(range(2)):", "while (N := N + 1) < 3 and (C):", "while N < 2:"],
        )
        counter, (a, b) = self.fresh("n"), (self.pick(*scope.assignable) for _ in range(2))
        step = [f"    {counter} += 1"] * head.startswith("while N")
        head = self.fill(head, scope, 3, A=a, B=b, N=counter)
        return [f"{counter} = 0", head, *step, *self.suite(scope, in_loop=True)]

    def definition(self, scope):
        name, (p, q, own) = self.fresh("f"), self.random.sample(POOL, 3)
        outer = [each for each in scope.assignable if each not in (p, q, own)][: self.pick(0, 1, 2)]
        head = [f"def {name}({p}, {q}={self.integer(scope, 1)}):"]
        body = [f"nonlocal {', '.join(outer)}"] * bool(outer)
        # Now and then it is local but unset, and so hides an outer variable.
        body.append(f"{own} = {p} + 1" if self.random.random() < 0.97 else f"if False: {own} = 0")
        names = [p, q, own, *outer]
        inner = scope.inner(assignable=names, walrus=names[1:], in_loop=False)
        body += self.block(inner, self.pick(0, 1, 2))
        if self.random.random() < 0.3 and not any("return" in line for line in body):
            # The function is a factory, and what it hands out outlives its call.
            body += self.definition(inner) + self.simple(inner) + [f"return {inner.functions[-1]}"]
            tail = [f"{name} = {name}({self.integer(scope, 1)})"]
        else:
            body, tail = [*body, self.fill("return E % 97", inner, 3)], []
        scope.functions.append(name)
        return head + indented(body) + tail

    def program(self):
        names = ["a", "b", *self.random.sample(POOL[2:], self.pick(1, 2, 3))]
        scope = Scope(names, walrus=self.random.sample(names, self.pick(0, 1, 2)))
        body = [f"{name} = {self.pick('1', '4', 'a + 1')}" for name in names[2:]]
        if self.random.random() < 0.1:
            body.append("assert a != 3, f'{a + b} and {(a, [b])} with {flag}'")
        body += self.block(scope, self.random.randint(2, 5))
        body.append("return mix(a, b, i, j, s=k)")
        return PRELUDE + "\n".join(["def program(mem, a, b, flag):", *indented(body), ""])
