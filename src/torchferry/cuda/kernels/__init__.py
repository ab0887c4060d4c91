"""Kernels that make the real device compute as a GPU does, in no more memory. Read `installing.py` first.

They are made of torch's own operators, and work on large tensors in pieces (`pieces.py`). How a call is cut up depends
only on its shapes, so a result is the same whatever memory is free.
"""
