"""Counts the instructions of a GEMM's loop of products for Blackwell, ours and Triton's."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

import tiledsl as tile
from support import triton_kernels
from tiledsl.kernels import products


def product_loop(cubin):
    """The opcodes of the shortest loop that has a product."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", text)
    code = {int(place, 16): (name, rest) for place, name, rest in lines}
    loops = [
        [code[at][0] for at in range(int(rest.rpartition("0x")[2], 16), place + 16, 16)]
        for place, (name, rest) in code.items()
        if name == "BRA"
    ]
    # A wait that fails branches out of line and back, past the block's exit.
    return min((x for x in loops if any("MMA" in n for n in x) and "EXIT" not in x), key=len)


def ours(target, piece):
    x = tile.spec((4096, 4096), tile.f16)
    return products.gemm.compile(x.partition(piece), x, x, target=target).cubin


def tritons(target, piece, warps):
    kernel, is_specialised = triton_kernels.described_gemm, target == "sm_100a"
    boxes = piece, (piece[0], 64), (64, piece[1])
    types = [f"tensordesc<fp16[{rows},{columns}]>" for rows, columns in boxes]
    signature = dict(zip(kernel.arg_names, [*types, "i32", "i32", "constexpr", "constexpr"]))
    constants = {"SPECIALISE": is_specialised, "Y_T": False}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    card = triton.backends.compiler.GPUTarget("cuda", int(target[3:-1]), 32)
    return triton.compile(source, target=card, options={"num_warps": warps}).asm["cubin"]


if __name__ == "__main__":
    for target, piece, warps in ("sm_100a", (128, 256), 8), ("sm_120a", (128, 128), 8):
        for name, cubin in (
            ("tiledsl", ours(target, piece)),
            ("Triton", tritons(target, piece, warps)),
        ):
            loop = product_loop(cubin)
            print(
                target, name, len(loop), "instructions,", sum("MMA" in n for n in loop), "products"
            )
