"""Frozen, validated settings. Standard library only."""
