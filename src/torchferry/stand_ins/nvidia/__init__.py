"""NVIDIA's monitoring tools, nvidia-smi and pynvml, answering for the real device."""
