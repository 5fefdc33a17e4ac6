"""From tile IR to machine code: scheduling, emission of LLVM text, and the toolchain."""
