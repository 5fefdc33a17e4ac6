"""Lowers reductions across a cluster, whose warps send their partial results to every block.

Every block has two slots, each with an mbarrier that counts the bytes that arrive, and reductions
use them in turn. None needs a barrier: a warp can send to a slot again only after the reduction
in between, to which every warp contributed after it had read that slot.
"""

from __future__ import annotations

from ...ir.core import Op
from ..targets import WARP
from .state import Emitter, Registers, lowers
from .writer import Index, literal

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32"


class ClusterReduction:
    def __init__(self, emitter: Emitter, op: Op) -> None:
        self.emitter, self.writer = emitter, emitter.writer
        self.barriers: Index = emitter.shared + op["start"]
        self.slot_bytes: int = op["slot_bytes"]
        self.turn = self.writer.variable("i32")
        self.turn.set(literal(0))

    def trade(self, words: Registers) -> Index:
        """Send words on which a warp agrees to every block, and wait for those of all warps.

        The result is their address: first every warp's first word, then every second, and so on.
        """
        emitter, writer = self.emitter, self.writer
        turn, warps = emitter.index(self.turn.get()), emitter.threads // WARP
        self.turn.set((turn + 1).register)
        barrier = self.barriers + (turn & 1) * 8
        slot = self.barriers + 16 + (turn & 1) * self.slot_bytes
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [#0], {4 * warps * len(words)};"
        writer.asm(text, barrier.register, when=emitter.local_thread.compare("eq", 0))

        emitter.sync_warp()  # The lanes that send vouch for the reads of the others.
        lane = emitter.thread & WARP - 1
        own, block = slot + emitter.thread // WARP * 4, (lane & emitter.blocks - 1).register
        place = emitter.index(emitter.in_block(own.register, block))
        bell = emitter.in_block(barrier.register, block)
        sends = lane.compare("ult", emitter.blocks)
        for number, word in enumerate(words):
            operands = (place + 4 * warps * number).register, word, bell
            writer.asm(f"{_SEND} [#0], #1, [#2];", *operands, when=sends)
        emitter.wait_for_mbarrier(barrier.register, turn // 2 & 1, ".acquire.cluster")
        return slot


@lowers("open_cluster_reduction")
def _open_cluster_reduction(emitter: Emitter, op: Op) -> None:
    reduction = emitter.cluster_reduction = ClusterReduction(emitter, op)
    writer, is_first = emitter.writer, emitter.local_thread.compare("eq", 0)
    for barrier in reduction.barriers, reduction.barriers + 8:
        writer.asm("mbarrier.init.shared::cta.b64 [#0], 1;", barrier.register, when=is_first)
    writer.asm("fence.mbarrier_init.release.cluster;")
    writer.asm("barrier.cluster.arrive.relaxed;")


@lowers("await_cluster")
def _await_cluster(emitter: Emitter, op: Op) -> None:
    emitter.writer.asm("barrier.cluster.wait;")
