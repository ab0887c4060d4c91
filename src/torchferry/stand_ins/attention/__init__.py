"""The attention that every package's stand-in computes, on tensors of shape (batch, length, heads, width).

Read `dense.py` first. `packed.py` builds on it for sequences of many lengths, and `opaque.py` makes that one operator.
"""
