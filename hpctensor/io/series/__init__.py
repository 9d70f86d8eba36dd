"""Time series: files that grow by one step at a time.

Each format is a module that names its ``LIBRARY`` and extra, and has these functions. All but the
last run on one rank.

- ``create(path, draft, schema)`` makes a series without steps.
- ``opened(path)`` is a context manager that gives its ``Contents``.
- ``truncate(path, names, count)`` drops all but the first steps, and what a kill has left.
- ``append(group, path, index, time, tensors)`` writes a step after the last.

The length of ``time`` is the number of finished steps, so it grows last and shrinks first.
"""
