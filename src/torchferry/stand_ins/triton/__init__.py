"""Triton without a GPU. Where it is installed, its kernels are interpreted. Where it is absent, they are refused."""
