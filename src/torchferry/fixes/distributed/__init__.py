"""Fixes that let MPS tensors take part in collectives, DDP and FSDP."""
