"""Running a notebook's cells in order, in a plain Python process, with or without IPython installed."""
