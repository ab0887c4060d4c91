"""Fixes for what differs outside the kernels: how workers start, Linux-only functions and the allocator."""
