"""The simulated CUDA GPU: what it lacks, how it fails, and the parts of torch that a CPU build leaves out.

Read `bindings.py` first, which runs while torch is imported, and then `device.py`, which runs just after.
"""
