"""Several simulated GPUs at once: NCCL's collectives, and DataParallel's copies.

Read `nccl.py` first, and then `collectives.py` for what NCCL refuses. `data_parallel.py` stands alone.
"""
