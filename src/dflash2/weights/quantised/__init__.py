"""Quantised safetensors checkpoints, read into the formats of `quantisation` with no value changed."""
