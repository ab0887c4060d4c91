"""Running a notebook's cells in order, in a plain Python process. IPython is needed only for magics.
Read `__main__.py` first.
"""
