"""Wraps a few lines of PTX in a kernel, and runs it on NumPy arrays."""

import struct

import numpy as np
import pytest

from tiledsl.runtime.simulator import Buffer, Program, Schedule, SimulationError

SCHEDULES = [Schedule("late"), Schedule("early"), Schedule("seeded", 1), Schedule("seeded", 2)]


def address_of(position):
    return (position + 1) << 32


def kernel(body, arrays, maps=0, preamble="", target="sm_90a", cluster=1):
    """A module in which `body` has these registers set.

    %t and %block are the thread and the block, and %s is the address of shared memory. %a0, %a1,
    ... point at the arrays, and %m0, %m1, ... at the tensor maps. %w0, %w1, ... point at word %t of
    each array, and %sw at word %t of shared memory.
    """
    parameters = [f".param .u64 array{i}" for i in range(arrays)]
    parameters += [f".param .align 64 .b8 map{i}[128]" for i in range(maps)]
    setup = [
        f"ld.param.u64 %a{i}, [array{i}]; mad.wide.u32 %w{i}, %t, 4, %a{i};" for i in range(arrays)
    ]
    setup += [f"mov.b64 %m{i}, map{i}; cvta.param.u64 %m{i}, %m{i};" for i in range(maps)]
    clustering = f" .reqnctapercluster {cluster}, 1, 1" if cluster > 1 else ""
    return f"""
.version 8.7
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 arena[];
{preamble}
.visible .entry example({", ".join(parameters)}){clustering}
{{
.reg .pred %p<8>;
.reg .b16 %h<8>;
.reg .b32 %r<32>;
.reg .b32 %t, %block, %s, %sw;
.reg .b32 %f<64>;
.reg .b64 %rd<16>;
.reg .b64 %a<8>;
.reg .b64 %w<8>;
.reg .b64 %m<4>;
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %s, arena; mad.lo.u32 %sw, %t, 4, %s;
{" ".join(setup)}
{body}
ret;
}}
"""


def launch(ptx, arrays, maps=(), threads=128, blocks=1, shared=1024, schedule=SCHEDULES[0]):
    buffers = [
        array
        if isinstance(array, Buffer)
        else Buffer(f"array{i}", address_of(i), array.reshape(-1).view(np.uint8), writable=True)
        for i, array in enumerate(arrays)
    ]
    Program(ptx).launch(
        grid=(blocks, 1, 1),
        threads=threads,
        shared_bytes=shared,
        parameters=[*(struct.pack("<Q", buffer.address) for buffer in buffers), *maps],
        buffers=buffers,
        schedule=schedule,
    )


def run(body, *arrays, maps=(), preamble="", cluster=1, **options):
    ptx = kernel(body, len(arrays), len(maps), preamble, cluster=cluster)
    launch(ptx, arrays, maps, **{"blocks": cluster} | options)


def report(body, *arrays, **options):
    """The error that running `body` raises."""
    with pytest.raises(SimulationError) as caught:
        run(body, *arrays, **options)
    return caught.value


def without(body, marker):
    """`body` less the lines that end in the comment `marker`."""
    lines = body.splitlines()
    kept = [line for line in lines if not line.endswith(f"// {marker}")]
    assert len(kept) < len(lines)
    return "\n".join(kept)


def evaluate(code, result_dtype, *operands, target="sm_90a"):
    """Runs `code`, which computes `d` from `a`, `b` and `c`, with one element a thread."""
    result = np.zeros(len(operands[0]), result_dtype)
    loads = []
    for i, (name, array) in enumerate(zip("dabc", [result, *operands])):
        bits = 8 * array.itemsize
        loads.append(f".reg .b{max(bits, 16)} {name};")
        loads.append(f"mad.wide.u32 %rd{i}, %t, {array.itemsize}, %a{i};")
        loads.append(f"ld.global.b{bits} {name}, [%rd{i}];")
    body = "\n".join([*loads, code, f"st.global.b{8 * result.itemsize} [%rd0], d;"])
    ptx = kernel(body, 1 + len(operands), target=target)
    launch(ptx, [result, *operands], threads=len(result))
    return result
