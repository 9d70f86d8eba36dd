"""Modules that only hold others."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from hpctensor.nn.module import Module


class ModuleList(Module):
    """A list of modules, which are named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def __len__(self) -> int:
        return len(self._own(Module))

    def __iter__(self) -> Iterator[Any]:
        return (module for _, module in self._own(Module))

    def _name(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} modules")
        return self._own(Module)[index][0]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return getattr(self, self._name(index))

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name(index), _checked(module))

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def _renumber(self, modules: list[Module]) -> None:
        for name, _ in self._own(Module):
            delattr(self, name)
        self.extend(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        position = len(self)
        for module in [_checked(module) for module in modules]:
            while hasattr(self, str(position)):  # A slice of a Sequential keeps its old names.
                position += 1
            self.add_module(str(position), module)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before a position."""
        modules = list(self)
        modules.insert(index, _checked(module))
        self._renumber(modules)
        return self


class Sequential(ModuleList):
    """Modules that run one after another. One mapping in their place gives them names."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, _checked(module))
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(self._own(Module)[index]))
        return super().__getitem__(index)

    def forward(self, input: Any) -> Any:
        """Give each module the result of the one before."""
        for module in self:
            input = module(input)
        return input


class ModuleDict(Module):
    """Modules by name."""

    def __init__(self, modules: Any = None) -> None:
        self.update(modules or ())

    def __len__(self) -> int:
        return len(self.items())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: str) -> bool:
        return isinstance(vars(self).get(name), Module)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, _checked(module))

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Any:
        """Remove a module, and return it."""
        module = self[name]
        delattr(self, name)
        return module

    def update(self, modules: Any) -> None:
        """Add modules from a mapping, or from pairs."""
        for name, module in dict(modules).items():
            self[name] = module

    def items(self) -> list[tuple[str, Any]]:
        """Return the names with their modules."""
        return self._own(Module)

    def keys(self) -> list[str]:
        """Return the names."""
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        """Return the modules."""
        return [module for _, module in self.items()]


def _checked(module: Any) -> Module:
    if not isinstance(module, Module):
        raise TypeError(f"a container holds instances of Module, not {module!r}")
    return module
