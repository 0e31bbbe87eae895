"""Drafting by n-gram lookup, which needs no network."""
