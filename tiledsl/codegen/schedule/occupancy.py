"""Keeps a large block from having a multiprocessor to itself, which would idle while it loads."""

from __future__ import annotations

from ...ir.core import Kernel
from ...ir.ops.elementwise import ELEMENTWISE
from ...ir.ops.memory import READS
from ..program import block_threads
from ..targets import REGISTER_FILE
from . import pressure
from .context import PassContext

LARGE_BLOCK = 384
_BESIDE_TILES = 16


def limit_registers(kernel: Kernel, context: PassContext) -> Kernel:
    """Asks, in place, for two large blocks on a multiprocessor, if their tiles leave room."""
    threads = block_threads(kernel)
    if not LARGE_BLOCK <= threads <= 512 or kernel.find("mma", "for"):
        return kernel
    # ptxas works through a chain of elementwise ops a few elements at a time.
    passing, live = (*ELEMENTWISE, *pressure.VIEWS, *READS), pressure.live_registers(kernel)
    loaded = sum(pressure.registers(op.result) for op in kernel.find(*READS))
    held = max(loaded, *(count for op, count in live.items() if op.kind not in passing))
    if held + _BESIDE_TILES <= REGISTER_FILE // (2 * threads):
        kernel.attributes["blocks_at_once"] = 2
    return kernel
