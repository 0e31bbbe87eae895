"""What was released keeps working: today's code against recordings of commit 21d8ff3, version 0.1.0.

The suite uses only the public surface, so no refactoring needs to touch it. A failure means that the code must change,
and never that the recordings must. `record.py` made them, and says how they hold on every processor.
"""
