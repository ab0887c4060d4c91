"""What a job tells the user: its summary, where it crashed, and the cure.
Read `summary.py` first.
"""
