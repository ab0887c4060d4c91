"""Putting tensors on the pretended GPUs, and what a tensor then says of its place."""
