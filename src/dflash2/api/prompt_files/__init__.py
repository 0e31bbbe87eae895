"""Prompt files and benchmark data sets."""
