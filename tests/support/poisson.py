"""The seven-point Laplacian on a cube, with zeros around it."""

import numpy as np


def triplets(n, rows):
    """Return the values, the rows and the columns of some rows of the matrix, row by row."""
    rows = rows[:, None]
    steps = np.array([-n * n, -n, -1, 0, 1, n, n * n], rows.dtype)
    place = rows // np.maximum(abs(steps), 1) % n + np.sign(steps)
    inside = (place >= 0) & (place < n)
    values = np.where(steps == 0, 6.0, -1.0)
    return tuple(np.broadcast_to(x, inside.shape)[inside] for x in (values, rows, rows + steps))
