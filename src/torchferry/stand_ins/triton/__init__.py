"""Triton without a GPU. Where it is installed, its kernels are interpreted. Where it is absent, they are refused.

Read `launches.py` for the first case, and `absent.py` for the second.
"""
