"""Moving bytes between memory and files quickly, with their checksums.

Start with `raw.py`, whose `Source` and `Sink` every format reads and writes through.
"""
