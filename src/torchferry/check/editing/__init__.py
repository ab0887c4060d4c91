"""`check --fix`: edits to the project's source, each tried in a run before it is kept.
Read `rounds.py` first, then `proposals.py`, which lists the function that mends each rule.
"""
