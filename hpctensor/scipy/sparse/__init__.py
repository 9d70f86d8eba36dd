"""Sparse matrices whose rows are sharded."""

from hpctensor.scipy.unsupported import missing as _missing

__all__: list[str] = []
__getattr__ = _missing(__name__)
