"""Quantised weights, in one form between the readers of checkpoints and the backends that compute with them."""
