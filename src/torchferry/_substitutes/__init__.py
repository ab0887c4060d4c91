"""Substitutes for parts of CUDA, which both the redirect and the fixes need."""
