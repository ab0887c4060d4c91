"""Judging the findings of `torchferry check`, and printing them.
Read `running.py` first, then `verdict.py`. `editing/` is `--fix`.
"""
