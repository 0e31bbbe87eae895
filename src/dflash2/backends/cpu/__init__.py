"""The ops on our batch-invariant C++ kernels."""
