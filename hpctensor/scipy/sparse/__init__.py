"""Sparse matrices whose rows are sharded over all ranks of a mesh. Their values are tensors, so
gradients reach them. A function that makes a new pattern is collective."""

import importlib as _importlib
import typing as _typing

from scipy.sparse import SparseEfficiencyWarning, SparseWarning

from hpctensor.scipy.sparse.builders import dok_array, dok_matrix, lil_array, lil_matrix
from hpctensor.scipy.sparse.classes import (
    coo_array,
    coo_matrix,
    csc_array,
    csc_matrix,
    csr_array,
    csr_matrix,
    from_local,
    isspmatrix,
    isspmatrix_coo,
    isspmatrix_csc,
    isspmatrix_csr,
)
from hpctensor.scipy.sparse.construct import (
    block_array,
    block_diag,
    bmat,
    dia_array,
    dia_matrix,
    diags,
    diags_array,
    eye,
    eye_array,
    find,
    hstack,
    identity,
    kron,
    kronsum,
    spdiags,
    tril,
    triu,
    vstack,
)
from hpctensor.scipy.sparse.formats import sparray, spmatrix
from hpctensor.scipy.sparse.matrix import issparse
from hpctensor.scipy.unsupported import missing as _missing

__all__ = [
    "SparseEfficiencyWarning", "SparseWarning", "block_array", "block_diag", "bmat", "coo_array",
    "coo_matrix", "csc_array", "csc_matrix", "csr_array", "csr_matrix", "dia_array", "dia_matrix",
    "diags", "diags_array", "dok_array", "dok_matrix", "eye", "eye_array", "find", "from_local",
    "hstack", "identity", "issparse", "isspmatrix", "isspmatrix_coo", "isspmatrix_csc",
    "isspmatrix_csr", "kron", "kronsum", "lil_array", "lil_matrix", "sparray", "spdiags",
    "spmatrix", "tril", "triu", "vstack",
]  # fmt: skip


def __getattr__(name: str) -> _typing.Any:
    if name == "linalg":
        return _importlib.import_module(f"{__name__}.linalg")
    return _missing(__name__)(name)
