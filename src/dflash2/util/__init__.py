"""Plumbing that knows nothing of models: typed JSON fields, files, the machine, and progress."""
