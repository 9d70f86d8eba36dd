"""NumPy's functions on tensors, one module for each family. Importing this fills the table."""

import importlib
import pkgutil

from hpctensor.core.table import register

for _family in pkgutil.iter_modules(__path__):
    register(vars(importlib.import_module(f"{__name__}.{_family.name}")))
