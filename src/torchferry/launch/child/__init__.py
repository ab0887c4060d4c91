"""The launched side: each Python of the job boots torchferry, opens its scope, and hands in its findings.
Read `boot.py` first, then `process.py`.
"""
