"""NVIDIA's monitoring tools, nvidia-smi and pynvml, answering for the real device.

`smi.py` is the command and `pynvml.py` the library. Read `gpu_identity.py`, which they share, first.
"""
