"""A tensor as it once was, with its history, tangents and fingerprint, for calls that are repeated."""

from typing import Any

from hpctensor.autograd.fingerprints import Fingerprints
from hpctensor.autograd.graph import SEVERED, set_track, twin
from hpctensor.autograd.saved import Saved
from hpctensor.core.dispatch import refresh, settle, writable
from hpctensor.core.tensor import DTensor, Scalar


class Kept:
    """An owner's present state. Its ``values``, if those are kept, are copied only before a write.

    If it is ``movable``, it may be brought back as another tensor, in other memory.
    """

    def __init__(
        self,
        owner: DTensor,
        fingerprints: Fingerprints,
        *,
        values: bool = True,
        movable: bool = False,
    ) -> None:
        settle(owner)
        refresh(owner)
        self.values = Saved(owner, always_copy=True) if values else None
        self.track, self._buffer, self._place = owner._track, owner._shared(), owner._geometry
        self._tangents = {
            level: Kept(tangent, fingerprints, movable=True)
            for level, tangent in tangents_of(owner).items()
        }
        self._origins = origins = fingerprints.origins
        self._origin = fingerprints.origin(owner) if movable else origins.get(self._buffer.family)

    def _is_overwritten(self, owner: DTensor) -> bool:
        return self.values is not None and self.values.get()._buffer is not owner._buffer

    def is_outdated(self, owner: DTensor) -> bool:
        """Tell whether the owner may have changed. A write to no elements changes only its history."""
        return (
            owner._track is not self.track
            or self._is_overwritten(owner)
            or self._origins.get(owner._buffer.family) is not self._origin
        )

    def write_values(self, owner: DTensor) -> None:
        """Give the owner these values again."""
        if self.values is None or not self._is_overwritten(owner):
            return
        values = self.values.get()
        if isinstance(owner, Scalar):  # Its block never changes: a write has given it another.
            owner._local, owner._buffer = values._local, values._buffer
        else:
            writable(owner, "ht.recompute", recorded=True)[...] = values._local
            owner._buffer.written()

    def give_history(self, owner: DTensor) -> None:
        """Give a tensor all but the values."""
        owner._track = self.track
        if self._tangents:
            tangents = {level: kept.anew() for level, kept in self._tangents.items()}
            owner._track = self.track._replace(tangents={**self.track.tangents, **tangents})
        if (origin := self._origin) is None:
            self._origins.pop(owner._buffer.family, None)
            return
        if origin.place is None and owner._geometry != self._place:
            origin = origin._replace(place=self._place)
        self._origins[owner._buffer.family] = origin

    def anew(self) -> DTensor:
        """Return a new tensor that is as the owner was."""
        assert self.values is not None
        values = self.values.get()
        # Others may share the copy that a write has left, and no later write would protect them.
        made: DTensor = twin(values) if values._buffer is self._buffer else values.copy("K")
        set_track(made, None)
        self.give_history(made)
        return made


def tangents_of(owner: DTensor) -> dict[Any, DTensor]:
    """Return an owner's tangents, by level."""
    tangents = (owner._track or SEVERED).tangents
    return {k: x for k, x in tangents.items() if isinstance(x, DTensor)} if tangents else {}
