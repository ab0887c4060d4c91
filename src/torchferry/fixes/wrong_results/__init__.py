"""Fixes for MPS kernels that silently give wrong values or gradients.

Most put a guard in front of the kernel: read `../kernel_guards.py` first, and then `backward_kernels.py`.
"""
