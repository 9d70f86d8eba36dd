"""NumPy's functions on tensors, one module for each family. Importing this fills the table."""

from hpctensor.core.table import register
from hpctensor.ops import (
    axes,
    casts,
    creation,
    elementwise,
    indexing,
    products,
    reductions,
    reshaping,
)

for _family in (axes, casts, creation, elementwise, indexing, products, reductions, reshaping):
    register(vars(_family))
