"""The command's side of a launch: working out what to start, starting it, and staying to watch it.
Read `program.py` first, then `supervisor.py`.
"""
