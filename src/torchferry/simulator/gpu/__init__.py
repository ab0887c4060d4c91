"""The simulated CUDA GPU: what it lacks, how it fails, and the parts of torch that a CPU build leaves out."""
