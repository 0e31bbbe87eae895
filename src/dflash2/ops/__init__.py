"""The primitives that models are written in: each in plain torch, and its native twin."""
