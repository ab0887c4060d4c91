"""Kernels that come with torch, and that only CUDA can run as they are.

`scaled_mm.py` stands alone. For flex attention, read `flex_attention.py` and then its arithmetic, `flex_scores.py`.
"""
