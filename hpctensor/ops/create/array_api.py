"""The Python Array API standard's namespace and inspection. A device there is a mesh here."""

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any

import numpy as np

from hpctensor.comm.mesh import ProcessMesh, default_mesh, known_default
from hpctensor.core.table import SPECIALS, SUBMODULES
from hpctensor.core.tensor import DTensor

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class NamespaceInfo:
    """The standard's inspection functions. Only making the first default mesh communicates."""

    def __init__(self) -> None:
        self._mesh, self._numpy = known_default(), np.__array_namespace_info__()

    def capabilities(self) -> dict[str, Any]:
        """Tell which optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> ProcessMesh:
        """Return the default mesh."""
        return self._mesh or default_mesh()

    def devices(self) -> tuple[ProcessMesh, ...]:
        """Return the default mesh. Any other mesh is a device too."""
        return (self.default_device(),)

    def default_dtypes(self, *, device: Any = None) -> Any:
        """Return the default dtype of each kind, which is NumPy's on every mesh."""
        return self._numpy.default_dtypes(device=_kind_of(device))

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        """Return the standard's dtypes by name, or those of some kinds."""
        return self._numpy.dtypes(device=_kind_of(device), kind=kind)


def _kind_of(device: Any) -> Any:
    return None if isinstance(device, ProcessMesh) else device


class MeshNamespace(ModuleType):
    """A module whose functions run with a given mesh as the default.

    Libraries call ``xp.asarray(2.0)`` or ``xp.zeros(n)`` without a device. Beside a tensor on a
    sub-communicator, that would build the world's mesh, and wait for ranks that never come.
    """

    def __init__(self, module: ModuleType, mesh: ProcessMesh) -> None:
        super().__init__(module.__name__, module.__doc__)
        self._module, self._mesh = module, mesh

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name in SUBMODULES and isinstance(found, ModuleType):
            return _on_mesh(found, self._mesh)
        if not (inspect.isfunction(found) or found is NamespaceInfo):
            return found

        @functools.wraps(found, updated=())
        def on_mesh(*args: Any, **kwargs: Any) -> Any:
            with self._mesh:
                return found(*args, **kwargs)

        setattr(self, name, on_mesh)
        return on_mesh

    def __dir__(self) -> list[str]:
        return dir(self._module)


# Callers compare namespaces by identity. Meshes live as long as the process anyway.
_on_mesh = functools.cache(MeshNamespace)


def _namespace(x: DTensor, api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(
            f"version {api_version!r} of the array API standard is not among {API_VERSIONS}"
        )
    package = importlib.import_module("hpctensor")
    return package if x.mesh is known_default() else _on_mesh(package, x.mesh)


SPECIALS["namespace"] = _namespace
