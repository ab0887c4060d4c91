"""Helpers for the files that torchferry stores. Start with `atomic.py`, which replaces one atomically.

`explaining.py` words the errors for a file that cannot be read or written.
"""
