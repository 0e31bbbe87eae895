"""Plumbing that knows nothing of models: typed JSON fields, files, the machine, and progress."""

VERSION = "0.2.0"
