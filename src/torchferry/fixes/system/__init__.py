"""Fixes for what differs outside the kernels: how workers start, Linux-only functions and the allocator.

Read `spawned_workers.py` first, which `main_file.py` and `worker_globals.py` serve. The other files stand alone.
"""
