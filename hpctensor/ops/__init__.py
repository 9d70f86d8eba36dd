"""NumPy's functions on tensors, one module for each family. Importing this fills the table."""

import importlib
import pkgutil

from hpctensor.core.table import register

for _family in pkgutil.walk_packages(__path__, f"{__name__}."):
    register(vars(importlib.import_module(_family.name)))
