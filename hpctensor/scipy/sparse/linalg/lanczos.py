"""Thick-restart Lanczos, which finds some eigenpairs of a Hermitian operator.

A Krylov space has only one vector of each eigenspace, so by itself it misses repeated eigenvalues.
Therefore the pairs that were found are locked, and the search starts again from a random vector that
is orthogonal to them, until it finds nothing better.
"""

import math
from dataclasses import dataclass

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.random import Generator
from hpctensor.scipy.sparse.linalg.basis import Basis, Small
from hpctensor.scipy.sparse.linalg.pullback import Product, random_like

#: The fewest vectors beside the locked ones with which the search starts again.
_LEAST_ROOM = 14
#: A search may end when its best vector can have at most this much of a better eigenvector.
_LEAK = 1e-6


def ranked(values: Small, which: str, margin: Small | float = 0.0) -> Small:
    """Return the indices of some values, most wanted first. Each counts as better by ``margin``."""
    if which == "BE":  # From the two ends in turn, starting at the top.
        ends = np.stack([ranked(values, "LA", margin), ranked(values, "SA", margin)], 1)
        return np.array(list(dict.fromkeys(ends.ravel().tolist())), int)
    merit = abs(values) if which[1] == "M" else values
    return np.argsort((-merit if which[0] == "L" else merit) - margin, kind="stable")


@dataclass
class Lanczos:
    """A search for ``k`` eigenpairs. The basis starts with those that are locked, of ``values``."""

    operator: Product
    #: The matrix of the inner product in which the operator is Hermitian, if it is not the usual.
    B: Product | None
    spec: DTensorSpec
    k: int
    which: str
    ncv: int
    tol: float
    rng: Generator
    #: Whether the operator is an inverse, whose eigenvalues may differ by many orders of magnitude.
    inverted: bool

    def __post_init__(self) -> None:
        self._room = min(self.spec.size, max(self.ncv, self.k + _LEAST_ROOM))
        self._eps = float(np.finfo(self.spec.dtype).eps)
        self.basis = Basis(self.spec, self._room + 1, self.B)
        self.values: Small = np.empty(0)

    def run(self, start: DTensor | None, maxiter: int) -> bool:
        """Lock the wanted pairs, and tell whether that succeeded. If not, lock those that converged."""
        outcome = self._search(start, self.ncv, maxiter)
        if outcome == "found" and self.k == 1 and start is None:
            return True
        while outcome == "found":
            # The caller's limit is for ARPACK's one search, with its own ncv.
            outcome = self._search(None, self._room, 10 * maxiter)
        if self.inverted and self.B is not None:
            self._purify()
        return outcome == "complete"

    def _search(self, start: DTensor | None, stop: int, maxiter: int) -> str:
        """Search beside the locked vectors. Return "found", "complete" or "failed"."""
        locked, kept = len(self.values), 0
        if not self._begin(locked, start):
            return "complete" if locked == self.k else "failed"
        projected = np.zeros((stop - locked, stop - locked))
        for cycle in range(1, maxiter + 1):
            size, beta, exhausted = self._expand(projected, locked, kept)
            ritz, vectors = np.linalg.eigh(projected[:size, :size], "U")
            errors = np.concatenate([np.zeros(locked), abs(beta * vectors[-1])])
            values = np.concatenate([self.values, ritz])
            noise = 4 * self._eps * abs(ritz if self.inverted else values).max()
            allowed = np.maximum(self.tol * abs(values), noise)
            # A copy of a locked value doesn't displace it.
            margin = np.where(np.arange(len(values)) < locked, allowed + 25 * noise, 0)
            order = ranked(values, self.which, margin)
            wanted, converged = order[: self.k], errors <= allowed
            if converged[wanted].all() and (wanted >= locked).any():
                if self.inverted:  # Rounding in the largest spoils those that are far smaller.
                    sizes = abs(values[wanted])
                    clean = sizes >= self._eps ** (1 / 3) * sizes[wanted >= locked].max()
                    exhausted, wanted = exhausted and clean.all(), wanted[clean | (wanted < locked)]
                self._lock(wanted, values, vectors)
                return "complete" if exhausted and len(wanted) == self.k else "found"
            if (wanted < locked).all():
                best = locked + ranked(ritz, self.which)[: 2 if self.which == "BE" else 1]
                merit = abs(values) if self.which[1] == "M" else values
                gaps = abs(merit[best, None] - merit[:locked]).min(1)
                if (errors[best] <= np.maximum(allowed[best], _LEAK * gaps)).all():
                    return "complete"
            if cycle == maxiter:
                self._lock(wanted[converged[wanted]], values, vectors)
                break
            # Keep the wanted Ritz vectors, and as many of the next best as leave half of the room.
            sought = max(int((wanted >= locked).sum()), 2 if self.which == "BE" and locked else 1)
            kept = min(sought + (size - sought) // 2, size - 1)
            keep = order[order >= locked][:kept] - locked
            stored = self.basis.vectors
            stored[locked : locked + kept] = self.basis.combination(vectors[:, keep].T, locked)
            stored[locked + kept] = stored[locked + size]
            projected[...] = 0
            projected[range(kept), range(kept)] = ritz[keep]
            projected[:kept, kept] = beta * vectors[-1, keep]
        return "failed"

    def _begin(self, count: int, start: DTensor | None = None) -> bool:
        """Append a vector, by default a random one. Tell whether any direction was left for it."""
        if count == self.spec.size:
            return False
        if start is not None and self.basis.append(count, start)[1] > 0:
            return True
        return self.basis.append(count, random_like(self.spec, self.rng))[1] > 0

    def _expand(self, projected: Small, locked: int, kept: int) -> tuple[int, float, bool]:
        """Fill the basis, and the upper triangle of the operator's projection on it.

        Return that matrix's size, the norm of what the last product has outside the basis, and
        whether the basis spans the whole space.
        """
        beta, size = 0.0, len(projected)
        for j in range(kept, size):
            count = locked + j + 1
            along, beta = self.basis.append(count, self.operator(self.basis[count - 1]))
            if not math.isfinite(beta):
                raise ValueError("eigsh: a product of the operator has infs or NaNs")
            projected[j, j] = along[-1].real
            if count == self.spec.size or not (beta or self._begin(count)):
                return j + 1, 0.0, True
            if j + 1 < size:
                projected[j, j + 1] = beta
        return size, beta, False

    def _lock(self, chosen: Small, values: Small, vectors: Small) -> None:
        """Move some of the locked vectors and the Ritz vectors to the start of the basis."""
        locked = len(self.values)
        weights = np.eye(len(values))
        weights[locked:, locked:] = vectors.T
        if len(chosen):
            self.basis.vectors[: len(chosen)] = self.basis.combination(weights[chosen])
        self.values = values[chosen]

    def _purify(self) -> None:
        """Remove what a singular ``B`` can't see from the vectors, by applying the operator again."""
        order = ranked(self.values, "LM")
        self._lock(order, self.values, np.empty((0, 0)))
        for i in range(len(order)):
            self.basis.append(i, self.operator(self.basis[i]))

    def standardise(self) -> None:
        """Fix the vectors' signs, and their basis in each eigenspace, which rounding would decide.

        Their products with some fixed random vectors become triangular, with a positive diagonal.
        """
        values, count, rng = self.values, len(self.values), Generator(3)
        order = np.argsort(values)
        scale = abs(values[order][1:]) if self.inverted else abs(values).max(initial=0)
        spaces = np.split(
            order, 1 + np.flatnonzero(np.diff(values[order]) > 100 * self._eps * scale)
        )
        probes = [
            self.basis.components(random_like(self.spec, rng), count)
            for _ in range(max(map(len, spaces)))
        ]
        weights = np.zeros((count, count), np.result_type(self.spec.dtype, float))
        for space in spaces if count else ():
            q, r = np.linalg.qr(np.transpose(probes)[space, : len(space)])
            weights[np.ix_(space, space)] = (q * np.where(r.diagonal().real < 0, -1, 1)).T
        if count:
            self.basis.vectors[:count] = self.basis.combination(weights)
