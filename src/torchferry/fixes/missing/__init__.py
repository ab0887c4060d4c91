"""Fixes for what MPS lacks and refuses with an error: types, operators, options and sizes."""
