"""The containers: torch's zip and its older format, safetensors, and models split over several files.

Start with `torch_format.py`, which defines the `Contents` that every reader returns.
"""
