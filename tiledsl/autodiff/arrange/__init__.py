"""Rearranges the reverse pass into fast kernels. Every step keeps its sums as they are."""

from __future__ import annotations

from ...ir.core import Kernel
from ..flow import WRITES
from ..reverse.sweep import Task
from .hoisting import hoist_invariants
from .masking import sink_masks
from .ordering import order_trips
from .owning import join_additions, store_owned
from .recording import split_recurrences
from .scaling import absorb_scalars
from .sizing import choose_sizes
from .swapping import swap_loops
from .transposing import sink_transposes


def arrange(kernel: Kernel, task: Task) -> list[Kernel]:
    """The kernels, in the order of their launches."""
    kernel.name += "_backward"
    has_products = bool(kernel.find("mma"))
    kernel = hoist_invariants(join_additions(kernel, task.host))
    *recurrences, kernel = split_recurrences(kernel, task)
    kernels = [each for each in (*recurrences, *swap_loops(kernel, task)) if each.find(*WRITES)]
    if has_products:
        kernels = [hoist_invariants(sink_masks(sink_transposes(each))) for each in kernels]
        kernels = [absorb_scalars(choose_sizes(each, task.host)) for each in kernels]
        kernels = list(map(order_trips, kernels))
    return [store_owned(each, task.host) for each in kernels]
