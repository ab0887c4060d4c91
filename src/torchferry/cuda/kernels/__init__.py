"""Kernels that make the CPU compute as a GPU does."""
