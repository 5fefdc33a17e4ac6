"""Programs for the host: guards, and then calls. They know nothing of kernels.

`nodes` has their expressions. `assembler` gives a program to the routines of `machine`, which LLVM
has compiled, and `python` runs one where those are not to be had.
"""
