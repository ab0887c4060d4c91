"""Fixes for what differs outside the kernels: workers, threads, Linux-only functions and the allocator.

Read `spawned_workers.py` first, which `by_value.py`, `main_file.py` and `missed_globals.py` serve.
"""
