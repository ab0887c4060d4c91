"""Several simulated GPUs at once: NCCL's collectives, and DataParallel's copies."""
