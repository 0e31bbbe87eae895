"""Files that users stored with a release still open. Each release's files are in a folder named for its commit.

A failure means that the code must change, and never that the files must. `record.py` writes a release's files.
"""
