"""The benchmark: ``make bench``, or ``make bench ROWS=heat`` for rows with that in their name."""
