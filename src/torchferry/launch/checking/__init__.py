"""What each of the program's processes does under `torchferry check`, beyond the repairs of `run`.
Read `watching.py` first: it is what the session installs once torch is imported.
"""
