"""Skip connections: layers that stash a value under a name, for a later layer to pop."""

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, Self

from hpctensor.autograd.replay import THREAD_STATE
from hpctensor.nn import Module, Sequential


class Namespace:
    """Keeps the skips of some layers apart from others of the same names. See ``isolate``."""

    __slots__ = ()


class Key(NamedTuple):
    """What identifies a skip."""

    namespace: Namespace | None
    name: str


class stash(NamedTuple):
    """``yield stash(name, tensor)`` keeps a tensor, or None, for the layer that pops the name."""

    name: str
    tensor: Any


class pop(NamedTuple):
    """``tensor = yield pop(name)`` takes what an earlier layer has stashed."""

    name: str


class _Stash(threading.local):
    def __init__(self) -> None:
        #: The skips that have been stashed and not yet popped.
        self.skips: dict[Key, Any] = {}


STASH = _Stash()
THREAD_STATE.append((STASH, "skips"))


class Skippable(Module):
    """What :func:`skippable` adds to a class."""

    #: The names that the class declares.
    _stashes: tuple[str, ...]
    _pops: tuple[str, ...]

    def isolate(self, namespace: Namespace, only: Iterable[str] | None = None) -> Self:
        """Move this layer's skips, or ``only`` those with some names, into a namespace. Return it."""
        if not isinstance(namespace, Namespace):
            raise TypeError(f"isolate takes a Namespace, not {namespace!r}")
        declared = (*self._stashes, *self._pops)
        names = declared if only is None else _names("only", only)
        if unknown := [name for name in names if name not in declared]:
            raise ValueError(f"isolate: {type(self).__name__} has not declared {unknown[0]!r}")
        vars(self)["_isolated"] = vars(self).get("_isolated", {}) | dict.fromkeys(names, namespace)
        return self

    def _key(self, name: str) -> Key:
        return Key(vars(self).get("_isolated", {}).get(name), name)


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[type[Module]], Any]:
    """Return a decorator for a layer whose ``forward`` is a generator of ``stash`` and ``pop``.

    The class gets the method ``isolate(namespace, only=None)``. It works outside a Pipe too.

    Parameters
    ----------
    stash, pop : iterable of str
        The names that ``forward`` stashes and pops. It must use each exactly once.
    """
    stashes, pops = _names("stash", stash), _names("pop", pop)

    def decorate(layer: type[Module]) -> Any:
        if not (isinstance(layer, type) and issubclass(layer, Module)):
            raise TypeError(f"skippable decorates a subclass of nn.Module, not {layer!r}")

        @functools.wraps(layer.forward)
        def forward(self: Skippable, *args: Any, **kwargs: Any) -> Any:
            return _obey(self, layer.forward(self, *args, **kwargs), stashes, pops)

        kept = {key: getattr(layer, key) for key in ("__module__", "__qualname__", "__doc__")}
        members = {**kept, "forward": forward, "_stashes": stashes, "_pops": pops}
        return type(layer.__name__, (layer, Skippable), members)

    return decorate


def _names(role: str, names: Iterable[str]) -> tuple[str, ...]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{role}= takes a list of names, not {names!r}")
    return tuple(dict.fromkeys(map(str, listed)))


def _obey(layer: Skippable, made: Any, stashes: tuple[str, ...], pops: tuple[str, ...]) -> Any:
    """Carry out the commands of a layer's generator, and return its result."""
    declared: dict[type, tuple[str, ...]] = {stash: stashes, pop: pops}
    due = [(kind, name) for kind, names in declared.items() for name in names]
    who, reply = type(layer).__name__, None
    while isinstance(made, Generator):
        try:
            command = made.send(reply)
        except StopIteration as stop:
            made = stop.value
            break
        kind = type(command)
        if kind not in declared:
            raise TypeError(f"{who} yielded a {kind.__name__}: yield only stash(...) or pop(...)")
        name, verb = command.name, kind.__name__
        if name not in declared[kind]:
            raise RuntimeError(f"{who} has not declared {name!r} in skippable({verb}=[...])")
        if (kind, name) not in due:
            raise RuntimeError(f"{who} may {verb} {name!r} only once")
        due.remove((kind, name))
        if kind is stash:
            STASH.skips[layer._key(name)], reply = command.tensor, None
        elif (key := layer._key(name)) not in STASH.skips:
            raise RuntimeError(f"{who} pops {name!r}, which no layer has stashed")
        else:
            reply = STASH.skips.pop(key)
    if due:
        omitted = " and ".join(f"{kind.__name__} {name!r}" for kind, name in due)
        raise RuntimeError(f"{who} has declared that it will {omitted}, but did not")
    return made


def _uses(name: str, layer: Module) -> Iterator[tuple[str, list[Key], list[Key]]]:
    """Yield the name of a layer, or of each in a Sequential, with the keys it stashes and pops."""
    if isinstance(layer, Sequential) and not isinstance(layer, Skippable):
        for key, child in layer._own(Module):
            yield from _uses(f"{name}.{key}", child)
        return
    inside = [module for module in layer.modules() if isinstance(module, Skippable)]
    stashes = {module._key(skip): module for module in inside for skip in module._stashes}
    pops = {module._key(skip): module for module in inside for skip in module._pops}
    # Any other module calls its sublayers in an order of its own, so skips among them are its affair.
    own = {key for key in stashes if key in pops and pops[key] is not stashes[key]}
    yield name, [key for key in stashes if key not in own], [key for key in pops if key not in own]


def connections(layers: Iterable[tuple[str, Module]]) -> list[tuple[Key, int, int]]:
    """Return each skip with the positions of the layers that stash and pop it, or raise its faults."""
    stashed: dict[Key, tuple[int, str]] = {}
    popped: dict[Key, int] = {}
    faults = []
    for position, (top, layer) in enumerate(layers):
        for name, stashes, pops in _uses(top, layer):
            for key in dict.fromkeys([*stashes, *pops]):
                skip = key.name
                if key in stashes and key in pops:
                    faults.append(f"{name!r} declared {skip!r} both as stashable and as poppable")
                elif key in (stashed if key in stashes else popped):
                    role = "stashable" if key in stashes else "poppable"
                    faults.append(
                        f"{name!r} redeclared {skip!r} as {role}: isolate it in a Namespace"
                    )
                elif key in stashes:
                    stashed[key] = position, name
                elif key in stashed:
                    popped[key] = position
                else:
                    faults.append(f"{name!r} declared {skip!r} as poppable, but it was not stashed")
    faults += [
        f"{name!r} declared {key.name!r} as stashable, but no layer pops it"
        for key, (_, name) in stashed.items()
        if key not in popped
    ]
    if faults:
        raise TypeError("\n  ".join(["the skip connections don't match:", *faults]))
    return [(key, position, popped[key]) for key, (position, _) in stashed.items()]


def verify_skippables(sequential: Sequential) -> None:
    """Check that each skip is stashed once and then popped once. Nothing communicates.

    Raises
    ------
    TypeError
        It lists every fault, with the names of the layer and of the skip.
    """
    if not isinstance(sequential, Sequential):
        raise TypeError(f"verify_skippables takes a Sequential, not a {type(sequential).__name__}")
    connections(sequential._own(Module))
