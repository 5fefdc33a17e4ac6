"""Kernels written in the public language: ready to launch, and meant to be copied.

Each module holds kernels, such as `tiledsl.kernels.products.gemm`.
"""
