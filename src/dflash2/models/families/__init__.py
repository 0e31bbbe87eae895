"""The model families that our decoder runs."""
