"""torch's pickles, in both directions. Reading one runs no code but what `allowlist.py` admits.

Start with `unpickler.py` for loading, and `pickler.py` for saving.
"""
