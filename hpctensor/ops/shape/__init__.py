"""Operators that rearrange elements without computing."""
