"""Fixes for MPS kernels that silently give wrong values or gradients."""
