"""Fixes for MPS kernels that silently misread a tensor that is not contiguous.

Most put a guard in front of the kernel: read `../kernel_guards.py` first, and then `grid_sampling.py`.
"""
