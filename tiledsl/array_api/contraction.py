"""`einsum`, as a chain of batched products from left to right."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from ..errors import CompileError
from ..frontend import promotion as rules
from ..frontend import reductions
from ..frontend.context import kernel_only
from ..frontend.tiles import Operand, Tile

Labels = list[str | int]
"""A letter for each axis, or for one under `...`, its place from the end of those."""
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    tile: Tile
    labels: Labels

    def arranged(self, *groups: Labels) -> Tile:
        """With one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.tile.shape))
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tile.permute(order).reshape(
            [math.prod(map(sizes.__getitem__, g)) for g in groups]
        )

    def summed_to(self, needed: Labels) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = reductions.sum(self.tile, axes) if axes else self.tile
        return _Term(total, [label for label in self.labels if label in needed])


@kernel_only
def einsum(subscripts: str, *operands: Operand) -> Tile:
    """NumPy's `einsum`. A letter stands for one size, and at most once in each operand."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    inputs, arrow, output = text.partition("->")
    words = inputs.split(",")
    if len(words) != len(operands) or not all(re.fullmatch(_TERM, w) for w in (*words, output)):
        raise CompileError('einsum takes subscripts such as "ik,kj->ij", and a tile for each input')
    tiles = map(rules.as_tile, operands)
    terms = [_Term(t, _labels(word, t.ndim)) for word, t in zip(words, tiles)]
    sizes: dict[str | int, int] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tile.shape):
            if sizes.setdefault(label, size) != size:
                name = label if isinstance(label, str) else "..."
                raise CompileError(f"`{name}` has sizes {sizes[label]} and {size}; broadcast first")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    unnamed = sum(isinstance(label, int) for label in sizes)
    wanted = _labels(output, len(output.replace("...", "")) + unnamed)
    if not set(wanted) <= sizes.keys():
        raise CompileError(f"the output `{output}` has a letter that no input has")

    result, *rest = terms
    while rest:
        term, *rest = rest
        needed = wanted + [label for later in rest for label in later.labels]
        result = _product(result, term, needed, sizes, is_summed=len(wanted) < len(sizes))
    return result.summed_to(wanted).arranged(*([label] for label in wanted))


def _labels(word: str, rank: int) -> Labels:
    before, dots, after = word.partition("...")
    labels: Labels = [*before, *range(len(before + after) - rank if dots else 0, 0), *after]
    if len(labels) != rank:
        raise CompileError(f"`{word}` does not name {rank} axes")
    if len(set(labels)) < rank:
        raise CompileError(f"`{word}` repeats a letter; take a diagonal with tile.diag")
    return labels


def _product(
    a: _Term, b: _Term, needed: Labels, sizes: dict[str | int, int], *, is_summed: bool
) -> _Term:
    """`is_summed` says whether the whole `einsum` has a sum, here or in another product."""
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    each = [[label] for label in batch]
    left, right = a.arranged(*each, rows, summed), b.arranged(*each, summed, columns)
    labels = batch + rows + columns
    if is_summed and not summed:  # A term of a sum is as wide as the sum.
        wide = rules.accumulator_dtype(rules.promote([left, right]))
        left, right = (t if t.dtype is wide else t.astype(wide) for t in (left, right))
    product = left @ right if summed else left * right
    return _Term(product.reshape([sizes[label] for label in labels]), labels)
