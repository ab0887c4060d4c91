"""The simulated GPU's operators: the kernels that only CUDA has, and the calls that CUDA refuses.

Read `kernels.py` first for the kernels, and `limits.py` and `mixing.py` for the refusals.
"""
