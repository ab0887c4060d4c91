"""`doctor --verify`: a real Mac tries what the fixes and the simulator claim about it.

Read `trials.py` first. It runs the reproducers, and `report.py` words the results.
"""
