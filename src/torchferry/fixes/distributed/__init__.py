"""Fixes that let MPS tensors take part in collectives, DDP and FSDP.

Read `collectives.py` first. It declares the `gloo` fix, to which `sharding.py` adds FSDP.
"""
