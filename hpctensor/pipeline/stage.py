"""A stage: consecutive layers on one mesh, and the links that lead into it and out of it."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.state import with_skips
from hpctensor.nn import Module
from hpctensor.pipeline.skips import Key, Stashed, connections
from hpctensor.random.legacy import GLOBAL
from hpctensor.random.source import Source

Named = Sequence[tuple[str, Module]]


class Link(NamedTuple):
    """The way of a skip from one stage to another, or without a ``key`` that of a stage's result.

    Ranks know it by its ``number``, so namespaces need no identity that they share.
    """

    number: int
    source: int
    target: int
    key: Key | None

    @property
    def label(self) -> str:
        """Its name in profiles."""
        return "activation" if self.key is None else f"skip {self.key.name!r}"


class Stage:
    """Stage number ``index``. Every rank knows all stages, and runs those whose mesh it is in."""

    def __init__(self, index: int, mesh: ProcessMesh, named: Named, links: Sequence[Link]) -> None:
        self.index, self.mesh = index, mesh
        self.layers = [layer for _, layer in named]
        self.inputs = [link for link in links if link.target == index]
        self.outputs = [link for link in links if link.source == index]
        first, last = named[0][0], named[-1][0]
        self._names = f"layer {first!r}" if len(named) == 1 else f"layers {first!r} to {last!r}"

    def forward(self, value: Any, popped: dict[Key, Any]) -> tuple[Any, dict[Key, Any]]:
        """Run the layers with the skips from earlier stages. Return their result, and those for later."""
        skips = {key: Stashed(skip) for key, skip in popped.items()}
        with with_skips(skips):
            for layer in self.layers:
                value = feed(layer, value)
        keys = [link.key for link in self.outputs if link.key is not None]
        if missing := [key.name for key in keys if key not in skips]:
            raise RuntimeError(f"the layer that stashes {missing[0]!r} was not called")
        return value, {key: skips[key].value for key in keys}

    def __str__(self) -> str:
        return f"stage {self.index} ({self._names})"


def stages_of(named: Named, balance: Sequence[int], meshes: Sequence[ProcessMesh]) -> list[Stage]:
    """Cut layers into stages that take the meshes in turn, or raise the faults of their skips."""
    homes = [index for index, count in enumerate(balance) for _ in range(count)]
    ways: list[tuple[int, int, Key | None]] = [(i, i + 1, None) for i in range(len(balance) - 1)]
    ways += [(homes[a], homes[b], key) for key, a, b in connections(named) if homes[a] != homes[b]]
    links = [Link(number, *way) for number, way in enumerate(ways)]
    return [
        Stage(index, meshes[index % len(meshes)], named[homes.index(index) :][:count], links)
        for index, count in enumerate(balance)
    ]


def feed(layer: Module, value: Any) -> Any:
    """Call a layer. A tuple is unpacked, unless the layer has just one parameter to take it."""
    if type(value) is tuple and (len(value) == 1 or not _takes_one(layer)):
        return layer(*value)
    return layer(value)


def _takes_one(layer: Module) -> bool:
    parameters = inspect.signature(layer.forward).parameters.values()
    kinds = [p.kind for p in parameters if p.kind <= p.VAR_POSITIONAL]
    return len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL


def generators(layers: Iterable[Module]) -> list[Source]:
    """Return the global random generator, and then those that are attributes of some layers."""
    found = [x for layer in layers for module in layer.modules() for _, x in module._own(Source)]
    return list(dict.fromkeys([GLOBAL, *found]))
