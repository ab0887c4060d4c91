"""Kernels that come with torch, and that only CUDA can run as they are."""
