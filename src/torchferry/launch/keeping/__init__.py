"""`check` leaves the user's files as it found them.

Before the program changes a path, `guard.py` notes it in `ledger.py`, with a hard link to the old file. It runs in each
Python and, on Linux, in `system_calls.py` for all other code. Afterwards a process of its own, `keeper.py`, ends what
is left of the program and has `restoring.py` put the files back.
"""
