"""torch's pickles, in both directions. Reading one runs no code but what `allowlist.py` admits."""
