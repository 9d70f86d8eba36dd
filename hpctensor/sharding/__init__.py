"""Choosing layouts: schemas, rules, the planner and its cache. No MPI and no data."""
