"""Fixes for what MPS lacks and refuses with an error: types, operators, options and sizes.

Read `type_strings.py` first, for a small example. `dtypes.py` and `operators.py` cover the most.
"""
