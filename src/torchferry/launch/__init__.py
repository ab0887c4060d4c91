"""Composing the redirection, the fixes and the simulator, and starting programs under them.

Read `job.py` first. `parent/` starts a job's program, and `child/` runs inside each of its Pythons.
"""
