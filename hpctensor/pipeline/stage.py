"""A stage: consecutive layers on one mesh, and the links that lead into it and out of it."""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.state import setting
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.nn import Module, Sequential
from hpctensor.pipeline.skips import STASH, Key, connections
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


class PipeStage:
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
        skips = dict(popped)
        with setting(STASH, skips=skips):
            for layer in self.layers:
                value = feed(layer, value)
        keys = [link.key for link in self.outputs if link.key is not None]
        if missing := [key.name for key in keys if key not in skips]:
            raise RuntimeError(f"the layer that stashes {missing[0]!r} was not called")
        return value, {key: skips[key] for key in keys}

    def __str__(self) -> str:
        return f"stage {self.index} ({self._names})"


class Aliases:
    """The tensors of a stage's input that are, in the unsplit model, also skips yet to be popped.

    Here those skips are copies, which a write in place would not reach. ``marks`` are what the
    stage before returned from ``onward``.
    """

    def __init__(self, stage: PipeStage, value: Any, marks: Sequence[tuple[int, str, int]]) -> None:
        self._stage, found = stage, leaves(value) if marks else []
        self._watched = [(found[at], name, target) for at, name, target in marks]

    def onward(self, value: Any, skips: dict[Key, Any]) -> list[tuple[int, str, int]]:
        """Raise if any has been written to. Return the places of those in the stage's result."""
        for tensor, name, _ in self._watched:
            if (buffer := tensor._shared()).changed or buffer.stale:
                raise RuntimeError(
                    f"a layer writes in place to the tensor that an earlier stage stashed as {name!r}, "
                    "so the result would depend on the balance: stash a copy, or don't write in place"
                )
        pending = [entry for entry in self._watched if entry[2] > self._stage.index]
        for link in self._stage.outputs:
            if link.key is not None:
                pending += [(x, link.key.name, link.target) for x in leaves(skips[link.key])]
        return [
            (at, name, target)
            for skip, name, target in pending
            for at, x in enumerate(leaves(value))
            if isinstance(x, DTensor) and isinstance(skip, DTensor)
            if x._shared().family is skip._shared().family
        ]


def stages_of(
    named: Named, balance: Sequence[int], meshes: Sequence[ProcessMesh]
) -> list[PipeStage]:
    """Cut layers into stages that take the meshes in turn, or raise the faults of their skips."""
    homes = [index for index, count in enumerate(balance) for _ in range(count)]
    ways: list[tuple[int, int, Key | None]] = [(i, i + 1, None) for i in range(len(balance) - 1)]
    ways += [(homes[a], homes[b], key) for key, a, b in connections(named) if homes[a] != homes[b]]
    links = [Link(number, *way) for number, way in enumerate(ways)]
    return [
        PipeStage(index, meshes[index % len(meshes)], named[homes.index(index) :][:count], links)
        for index, count in enumerate(balance)
    ]


def feed(layer: Module, value: Any) -> Any:
    """Call a layer, or each in a Sequential. A tuple is unpacked, unless its items don't fit."""
    if is_plain(layer):
        return functools.reduce(lambda x, inner: feed(inner, x), layer, value)
    if type(value) is tuple and (len(value) == 1 or not _takes_one(layer)):
        return layer(*value)
    return layer(value)


def is_plain(layer: Module) -> TypeGuard[Sequential]:
    """Tell whether a module does nothing but call its layers in turn."""
    hooked = layer._hooks or layer._pre_hooks
    return getattr(layer.forward, "__func__", None) is Sequential.forward and not hooked


def _takes_one(layer: Module) -> bool:
    parameters = inspect.signature(layer.forward).parameters.values()
    kinds = [p.kind for p in parameters if p.kind <= p.VAR_POSITIONAL]
    return len(kinds) == 1 and kinds[0] != inspect.Parameter.VAR_POSITIONAL


def generators(layers: Iterable[Module]) -> list[Source]:
    """Return the global random generator, and then those that are attributes of some layers."""
    found = [x for layer in layers for module in layer.modules() for _, x in module._own(Source)]
    return list(dict.fromkeys([GLOBAL, *found]))
