"""Hundreds of tests start a Python, which would spend a third of its time in the garbage collector."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
