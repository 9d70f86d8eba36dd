"""Indexing, and assignment by index."""
