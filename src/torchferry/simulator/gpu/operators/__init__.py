"""The simulated GPU's operators: the kernels that only CUDA has, and the calls that CUDA refuses."""
