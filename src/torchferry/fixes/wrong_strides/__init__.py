"""Fixes for MPS kernels that silently misread a tensor that is not contiguous."""
