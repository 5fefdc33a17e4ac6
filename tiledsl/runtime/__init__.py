"""Runs kernels. Each line imports only those below it.

torch_op, array_kernels    built on kernels
kernel                     `@tile.entry`
plans/                     guards and native launches, for calls like an earlier one
devices/                   cuda, sim and cpu
launch/                    from arguments to the driver call
programs/                  what a plan is made of, and the routines that run it
compile/, lazy             variants and the disk cache; `tile.DeviceOp`
arrays/                    `tile.Array`, memory and transfers
queues/                    streams, events and graphs
interop/, settings         PyTorch and CuPy; the environment
driver, notices            the CUDA driver; messages that are said once
simulator/                 runs PTX on the CPU
"""
