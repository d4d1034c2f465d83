"""BERT-family encoder layers in int8, as numba kernels.

A library's int8 matmul widens every accumulator to 32 bits, which takes a third of its time on AVX2. These kernels
quantize so that accumulators fit 16 bits. They also fix the order of all floating-point operations, so results are
bit-identical on every CPU.
"""
