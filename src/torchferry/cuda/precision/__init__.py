"""Autocast and gradient scalers that were written for CUDA, giving CUDA's types on the real device."""
