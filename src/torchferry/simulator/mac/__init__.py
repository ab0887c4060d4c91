"""The simulated Mac: what it lacks, how it fails, and the system around it.

Read `device.py` first, and then `refusals.py`. `macos.py` and `workers.py` imitate the system.
"""
