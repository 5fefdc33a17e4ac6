"""The passes, in order. Each takes a kernel and a `PassContext`, and gives a kernel.

A pass whose docstring says "in place" changes the kernel that it is given. The others copy it.
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir.core import Kernel
from .atomics import combine_atomics
from .bounds import cheapen_bounds
from .context import PassContext
from .grid import flatten_grid
from .layout.assignment import assign_layouts
from .layout.clusters import spread_over_cluster
from .memory.allocation import allocate_shared_memory
from .memory.overlap import overlap_launches
from .memory.synchronisation import synchronise
from .memory.waits import place_waits
from .occupancy import limit_registers
from .orientation import orient_products
from .partial_sums import keep_partial_sums
from .pipeline.hoisting import hoist_loads
from .pipeline.interleaving import interleave_products
from .pipeline.loads import pipeline_loads
from .pipeline.multicast import multicast_loads
from .pipeline.operands import share_operands
from .pipeline.peeling import peel_edges
from .pipeline.prefetch import prefetch_loads
from .pipeline.roles import share_registers, sink_scalars
from .pipeline.rotation import rotate_products
from .pipeline.sinking import sink_waits
from .pipeline.stagger import stagger_late_loads
from .pipeline.subtiling import subtile_epilogue
from .pipeline.tma_stores import store_by_tma
from .pipeline.warp_specialisation import specialise_warps
from .product_subtiles import subtile_products
from .ragged import find_pieces
from .simplify import simplify
from .specialise import specialise
from .splitting import split_products
from .tensor_memory.delegation import delegate_products
from .tensor_memory.placement import use_tensor_memory
from .warps import choose_warps
from .windows import merge_windows

Pass = Callable[[Kernel, PassContext], Kernel]

PASSES: list[Pass] = [
    # First, so that no other pass needs the launch.
    specialise,
    # Before anything is decided by how the kernel is spelled.
    simplify,
    # A loop's sums are carried by its products now, and engines are still to be chosen.
    orient_products,
    # Only the products that are not part of a sum are left.
    subtile_products,
    # It makes reductions and tiles, which the choice of warps has to see.
    combine_atomics,
    # Buffers and layouts depend on the engines and the number of threads.
    choose_warps,
    # How many parts there are depends on the number of threads.
    keep_partial_sums,
    # If nothing below fits, scheduling starts again here with the next strategy.
    split_products,
    # Before layouts, since a factor that goes straight to a buffer needs none.
    share_operands,
    # It tries layouts for a whole cluster. The next pass keeps them if it succeeds.
    spread_over_cluster,
    assign_layouts,
    # Only layouts show which stores are of accumulators.
    store_by_tma,
    # It spends the shared memory that factors and stores have left.
    prefetch_loads,
    # It cuts up the stores and the loads that the last two made.
    subtile_epilogue,
    # Every fetch is known by now, and the grid still has its axes.
    multicast_loads,
    flatten_grid,
    # The loads that are left go to registers, and have their layouts.
    merge_windows,
    # Layouts tell how many registers a load takes.
    hoist_loads,
    # If the result does not fit, scheduling starts again here with fewer stages.
    pipeline_loads,
    # The fetches that are left are the producer's.
    specialise_warps,
    # Rings show which products need nothing from the consumers. Those get no waits.
    delegate_products,
    # What no pipeline waits for. Rotation moves these waits.
    place_waits,
    # These two reorder the producer's loop, and then the consumers'.
    stagger_late_loads,
    rotate_products,
    # Rotation looks for each wait right behind its product, and so does the first of these.
    interleave_products,
    sink_waits,
    # Only now is it known whether the kernel is persistent.
    find_pieces,
    # It copies loops, so it follows all that changes them.
    peel_edges,
    # Peeling reads comparisons as they were written.
    cheapen_bounds,
    # Waits and loops are final, and so is how long sums can stay there.
    use_tensor_memory,
    # Lifetimes are final. The check that the kernel fits comes after this.
    allocate_shared_memory,
    # Only offsets show which buffers share bytes.
    synchronise,
    # No op moves any more, so what is alive at once is known.
    limit_registers,
    # It needs the same.
    share_registers,
    # A pass that copied the kernel would lift them out again.
    sink_scalars,
    # Last, so that no access moves above its wait.
    overlap_launches,
]
