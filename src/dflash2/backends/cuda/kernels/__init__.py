"""Triton kernels. Tensors are contiguous, sums are float32, and upper-case arguments are fixed at compile time."""
