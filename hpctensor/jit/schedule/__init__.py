"""Grouping a segment's operators into kernels and chains, from metadata alone."""
