"""Fixes for kernels that misread an operand, or read one that they should ignore."""
