"""The history of L-BFGS: the latest steps ``s``, and the changes ``y`` that they made to the gradient.

The pairs are the rows of one matrix, and their inner products are kept on the host. So a direction
takes two matrix products and one all-reduce, however many pairs there are (the compact form).
"""

from collections.abc import Iterable, Iterator

import numpy as np

from hpctensor.quasinewton.space import Small, Space, Vector
from hpctensor_kernels import Array

#: Room is made for this many pairs at first, and doubled as needed.
_FIRST_ROOM = 16
#: Products that need a temporary take this many columns of the matrix at a time.
_COLUMNS = 1 << 14


class History:
    """Up to ``limit`` pairs. Row ``2 * i`` is an ``s``, and the next row is its ``y``.

    When it is full, a new pair overwrites the oldest.
    """

    def __init__(self, space: Space, limit: int) -> None:
        self.space, self.limit = space, limit
        self.clear()

    def clear(self) -> None:
        """Forget all pairs."""
        #: The inner products of the rows with each other.
        self.gram: Small = np.zeros((0, 0))
        #: Which pair is the oldest.
        self.oldest = 0
        self._matrices = self._allocated(0)

    def __len__(self) -> int:
        return len(self.gram) // 2

    @property
    def step_rows(self) -> Small:
        """The rows that hold an ``s``, from the oldest to the newest."""
        return 2 * ((np.arange(len(self)) + self.oldest) % max(len(self), 1))

    @property
    def scale(self) -> float:
        """The multiple of the identity that the inverse Hessian is built on: the newest s.y / y.y."""
        if not len(self):
            return 1.0
        s = self.step_rows[-1]
        return float(self.gram[s, s + 1] / self.gram[s + 1, s + 1])

    def _allocated(self, pairs: int) -> list[Array]:
        """Return an uninitialised matrix for each segment of the space."""
        space, self._room = self.space, pairs
        widths = (span.stop - span.start for span, _ in space.segments)
        return [space.backend.empty((2 * pairs, width), space.dtype) for width in widths]

    def _parts(self) -> Iterator[tuple[Array, slice, bool]]:
        for matrix, (span, counted) in zip(self._matrices, self.space.segments, strict=True):
            yield matrix[: len(self.gram)], span, counted

    def _store(self, row: int, vector: Vector) -> None:
        for matrix, (span, _) in zip(self._matrices, self.space.segments, strict=True):
            matrix[row] = vector[span]

    def rows(self) -> Iterator[Vector]:
        """Yield a copy of each row."""
        for row in range(len(self.gram)):
            vector = self.space.zeros()
            for matrix, span, _ in self._parts():
                vector[span] = matrix[row]
            yield vector

    def restore(self, rows: Iterable[Vector], gram: Small, oldest: int) -> None:
        """Take the rows and attributes of another history."""
        self._matrices, self.gram, self.oldest = self._allocated(len(gram) // 2), gram, oldest
        for row, vector in enumerate(rows):
            self._store(row, vector)

    def _make_room(self, pairs: int) -> None:
        """Move the newest pairs, oldest first, into matrices with room for this many."""
        kept = (self.step_rows[-pairs:, None] + [0, 1]).ravel()
        before, self._matrices = self._matrices, self._allocated(pairs)
        for old, new in zip(before, self._matrices, strict=True):
            for row, source in enumerate(kept.tolist()):
                new[row] = old[source]
        self.gram, self.oldest = self.gram[np.ix_(kept, kept)], 0

    def update(self, s: Vector, y: Vector, gradient: Vector, least: float) -> Small:
        """Add a pair if ``s.y > least``, and return the rows' products with a gradient. One all-reduce."""
        if len(self) > self.limit or len(self) == self._room < self.limit:
            self._make_room(min(self.limit, max(2 * len(self), _FIRST_ROOM)))
        vectors = s, y, gradient
        own = [[self.space.dot(a, b) for b in vectors] for a in (s, y)]
        found = self.space.reduce(np.vstack([self.products(*vectors), own])).reshape(-1, 3)
        old, new = found[:-2], found[-2:]
        if not (new[0, 1] > least and np.isfinite(new).all() and new[1, 1] > 0):
            return old[:, 2]
        if len(self) < self.limit:
            at, old = len(old), found
            self.gram = np.pad(self.gram, (0, 2))
        else:
            at, self.oldest = 2 * self.oldest, (self.oldest + 1) % len(self)
            old[at : at + 2] = new
        self.gram[:, at : at + 2], self.gram[at : at + 2] = old[:, :2], old[:, :2].T
        self._store(at, s)
        self._store(at + 1, y)
        return old[:, 2]

    def products(self, *vectors: Vector) -> Small:
        """Return this rank's addends of the rows' inner products, with a column for each vector."""
        total = np.zeros((len(self.gram), len(vectors)))
        for matrix, span, counted in self._parts():
            if counted and len(self):
                found = self.space.backend.xp.stack([matrix @ v[span] for v in vectors], 1)
                total += self.space.backend.to_host(found)
        return total

    def split_gram(self, chosen: Vector) -> Small:
        """Return this rank's addends of ``gram`` over the elements in a mask, and over the others."""
        xp = self.space.backend.xp
        total = xp.zeros((2, *self.gram.shape))
        for matrix, span, counted in self._parts():
            for start in range(0, matrix.shape[1] * counted, _COLUMNS):
                columns = slice(start, start + _COLUMNS)
                inside = matrix[:, columns] * chosen[span][columns]
                total[0] += inside @ inside.T
                outside = xp.subtract(matrix[:, columns], inside, out=inside)
                total[1] += outside @ outside.T
        return self.space.backend.to_host(total)

    def combination(self, weights: Small) -> Vector:
        """Return a weighted sum of the rows."""
        total = self.space.zeros()
        if len(self):
            on_device = self.space.backend.bring(weights.astype(self.space.dtype))
            for matrix, span, _ in self._parts():
                total[span] = on_device @ matrix
        return total

    def inverse_weights(self, products: Small, scale: float) -> Small:
        """Return the rows' weights in ``H v - scale * v``, given their products with ``v``.

        This is the two-loop recursion for the inverse Hessian ``H``, on coefficients in place of vectors.
        """
        gram, weights, rows = self.gram, np.zeros(products.shape), self.step_rows.tolist()
        for s in reversed(rows):
            weights[s + 1] = -(products[s] + gram[s] @ weights) / gram[s, s + 1]
        first, weights = -weights, scale * weights
        for s in rows:
            second = (scale * products[s + 1] + gram[s + 1] @ weights) / gram[s, s + 1]
            weights[s] = first[s + 1] - second
        return weights

    def direction(self, gradient: Vector, products: Small) -> Vector:
        """Return the quasi-Newton step ``-H gradient``, given the result of ``update``. This is local."""
        direction = self.combination(-self.inverse_weights(products, self.scale))
        direction -= self.scale * gradient
        return direction
