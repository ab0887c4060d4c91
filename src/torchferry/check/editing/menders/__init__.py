"""The edits. Each function yields its alternatives for one finding, best first, and `proposals.py` lists it by rule."""
