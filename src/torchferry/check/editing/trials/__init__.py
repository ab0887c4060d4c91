"""Which edits to keep. Read `search.py` first."""
