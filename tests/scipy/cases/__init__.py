"""Rows for hpctensor.scipy, which SciPy is the oracle for. ``sp`` is one or the other."""
