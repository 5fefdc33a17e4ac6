"""Writes random kernels in f64, of the shapes that the rules for loops and their passes meet.

Each has a prologue on the block's rows, a loop over another array's, and an epilogue.
"""

import dataclasses
import linecache

import numpy as np

import tiledsl as tile

HEADER = """\
def kernel(y: tile.Out, z: tile.Sum, q: tile.Tensor, k: tile.Tensor, v: tile.Tensor,
           w: tile.Tensor, bias: tile.Tensor, n: int):
    h, i, (_, BM, D), BN = tile.block_id(0), tile.block_id(1), y.shape, {BN}
    g = {group}
    t, u, first = q.load_like(y)[0], w.load_like(y), y.origin[1]
    ks, vs, rows = k[g].partition((BN, D)), v[g].partition((BN, D)), first + tile.iota(BM)[:, None]
"""
SMOOTH = [
    "tile.tanh({})",
    "tile.sigmoid({})",
    "tile.sin({}) * 0.5",
    "abs({})",
    "{} * 0.7",
    "tile.clip({}, -1, 1)",
    "tile.where({0} > 0.01, tile.sqrt({0}), {0})",
    "tile.maximum({}, 0.1)",
    "tile.log({0} * {0} + 1)",
]
OF_ROWS = [
    "{} * u",
    "{} + t",
    "{0} - tile.mean({0}, 1, keepdims=True)",
    "{0} * tile.rsqrt(tile.sum({0} * {0}, 1, keepdims=True) + 1)",
    "{0} - tile.max({0}, 0, keepdims=True)",
    "tile.softmax({}, 1)",
    "tile.cumsum({}, 0) * 0.3",
    "tile.cumprod(tile.cos({}), 1)",
    "{} * tile.cos(rows * 0.3)",
    "{} * (1 + i % 2)",
    "{0}.fill(0)[:, ::-1] * {0}",
    "({0} if h % 2 else {0} * {0})",
]
OF_SCORES = [
    "tile.where(columns <= rows + 1, {}, -3.0)",
    "tile.where(abs(columns - rows) < n, {}, 0.0)",
    "{} + (columns - rows) * 0.05",
    "{} + tile.cos(tile.iota(BN) * 1.0)",
    "{} * (1 + j % 2)",
    "{} * bias[h, 0, 0]",
    "{} + bias[h].partition((BM, BN)).load((i, j))",
    "{} + bias[0].gather((rows, columns), pad=0)",
    "{0} - tile.mean({0}, 1, keepdims=True)",
    "{0} * tile.sum(tk, 1)",
]
BOUNDS = [
    "ks.count[0]",
    "ks.count[0]",
    "min(tile.cdiv(first + BM, BN), ks.count[0])",
    "max(first - n, 0) // BN, min((first + BM + BN - 1) // BN, ks.count[0])",
    "min(i, ks.count[0] - 1), ks.count[0]",
    "i % 2, ks.count[0]",
    "0, ks.count[0], 2",
    "ks.count[0] - 1, -1, -1",
    "min(n, ks.count[0])",
]
UPDATES = {
    "sum": "acc = tile.mma(s, tv, acc)",
    "added": "acc += s @ tv\nl += tile.sum(s, 1, keepdims=True) ** 2",
    "sometimes": "if (i + j) % 3:\n    acc -= s @ tv",
    "twice": "acc = tile.mma(s * s, tk, tile.mma(s, tv, acc))",
    "online": (
        "top = tile.maximum(m, tile.max(s, 1, keepdims=True))\n"
        "p, alpha = tile.exp(s - top), tile.exp(m - top)\n"
        "l, m = l * alpha + tile.sum(p, 1, keepdims=True), top\n"
        "acc = tile.mma(p, tv, acc * alpha)"
    ),
    "affine": "acc = tile.mma(s, tv, acc * tile.cos(tile.sum(s, 1, keepdims=True)))",
    "general": "acc = tile.tanh(acc + s @ tv)\nt = t + acc * 0.1",
    "early": "acc = tile.mma(s, tv, acc)\nif tile.sum(abs(acc)) > 4 * n:\n    break",
    "state": "acc += t @ state\nstate = tile.mma(tk.T, tv, state * 0.9)",
    "decayed": "acc = tile.mma(s, tv, acc * 0.9)",
    "sum of sums": "state = tile.mma(tk.T, tv, state)\nacc += t @ state * 0.1",
    "each trip": "z.partition((BN, D)).add((j, 0), s.T @ t)",
}
RESULTS = ["acc", "acc / l", "acc / l", "acc / l + m + tile.log(l)", "acc * l + t"]


@dataclasses.dataclass
class Case:
    source: str
    sizes: dict
    seed: int

    def kernel(self):
        file = f"<gradient kernel {self.seed}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        exec(compile(self.source, file, "exec"), scope := {"tile": tile})
        return tile.entry(scope["kernel"])

    def values(self):
        random, (heads, groups, rows, keys, depth, piece, q, w, n) = (
            np.random.default_rng(self.seed),
            self.sizes.values(),
        )
        y, z = np.zeros((heads, rows, depth)), np.zeros((keys, depth))
        shapes = q, *[(groups, keys, depth)] * 2, w, (heads, rows, keys)
        return tile.partition(y, piece), z, *(random.uniform(-1, 1, each) for each in shapes), n


def _applied(random, text, forms, most):
    for _ in range(random.randint(0, most)):
        yield f"{text} = {random.choice(forms).format(text)}"


def generate(random):
    pick = random.choice
    (heads, groups), depth = pick([(1, 1), (2, 2), (4, 2), (3, 1)]), random.randint(2, 8)
    rows, keys = random.randint(1, 20), random.randint(1, 20)
    sizes = {
        **{"heads": heads, "groups": groups, "rows": rows, "keys": keys, "depth": depth},
        "piece": (1, pick([2, 4, 8]), pick([depth, 8])),
        "q": pick([*[(heads, rows, depth)] * 3, (1, rows, depth), (heads, 1, depth)]),
        "w": pick([(depth,), (1,)]),
        "n": random.randint(1, 9),
    }
    trip = [
        "tk, tv, columns = ks.load((j, 0)), vs.load((j, 0)), j * BN + tile.iota(BN)",
        *_applied(random, "tk", SMOOTH, pick([0, 1])),
        pick(["s = t @ tk.T", "s = (tk @ t.T).T"]),
        *_applied(random, "s", SMOOTH + OF_SCORES, 3),
        *pick([*UPDATES.values(), UPDATES["online"], UPDATES["sum"]]).splitlines(),
    ]
    lines = [
        *_applied(random, "t", SMOOTH + OF_ROWS, 2),
        "m, l = tile.full((BM, 1), -9, tile.f64), tile.ones((BM, 1), tile.f64)",
        f"acc = {pick(['tile.zeros((BM, D), tile.f64)', 't'])}",
        "state = tile.zeros((D, D), tile.f64)",
        f"for j in range({pick(BOUNDS)}):",
        *(f"    {line}" for line in trip),
        f"r = {pick(RESULTS)}",
        *_applied(random, "r", SMOOTH + OF_ROWS, 2),
        "y.store(r)",
        *pick([[], ["z[0].partition((D,)).add((0,), tile.sum(r, 0))"]]),
    ]
    group = pick(["h // (y.array_shape[0] // k.shape[0])", "h % k.shape[0]", "0"])
    source = HEADER.format(BN=pick([2, 4, 8]), group=group)
    return Case(source + "".join(f"    {line}\n" for line in lines), sizes, random.getrandbits(32))
