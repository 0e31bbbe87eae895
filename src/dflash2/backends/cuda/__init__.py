"""The ops for NVIDIA GPUs, on torch and Triton alone. Import it only where it is used: Triton may be absent."""
