"""Substitutes for parts of CUDA, which both the redirect and the fixes need.
Each file stands alone; `pinning.py` is the simplest to read first.
"""
