"""Running a Triton kernel as Python, on the NumPy operators of Triton's interpreter, with a GPU's results.

Read `launching.py` first. These modules import Triton, so they are loaded only at the first launch.
"""


class NotInterpreted(Exception):
    """A kernel uses something that cannot be run here. The launch turns it into a refusal that names the kernel."""
